// The subcommands of `grpojit`. main.cc fills their options. Each prints to stdout, and returns
// InvalidArgument for bad input (exit 2) or any other error for a failed run or check (exit 1).
#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <string>
#include <vector>

#include "grpojit/plan.h"
#include "grpojit/runtime.h"

namespace grpojit::tools {

struct CommonOptions {
  std::string device = "auto";
  std::optional<std::string> cache_dir;

  // Warnings go to stderr.
  RuntimeOptions runtime_options() const;
  absl::StatusOr<Device> parse_device() const;
};

struct RunOptions : CommonOptions {
  std::string path;
  std::vector<std::string> settings;
  std::string out;
  std::string route = "auto";
  std::string workspace_limit;
  bool check = false;
};
absl::Status run_command(const RunOptions& options);

struct DemoOptions : CommonOptions {
  int steps = 60;
  unsigned seed = 1;
};
absl::Status demo_command(const DemoOptions& options);

struct BenchOptions : CommonOptions {
  std::vector<std::string> only;
  std::vector<std::string> configs;
  std::string json;
  int rounds = 11;
  int positions = 0;
  int hidden = 0;
  int vocab = 0;
  bool sweep = false;
  bool profile = false;
};
absl::Status bench_command(const BenchOptions& options);

struct EmitOptions {
  std::string op = "grpo_loss";
  int vocab = 0;
  int hidden = 0;
  std::string dtype = "bf16";
  std::string arch = "sm_90";
  std::string route = "auto";
  std::vector<std::string> settings;
  bool bias = false;
  std::string family;
  std::string config;
  std::string format = "summary";
  std::string out;
};
absl::Status emit_command(const EmitOptions& options);

// Applies each "name=value".
absl::Status apply_settings(const std::vector<std::string>& settings, Objective& objective,
                            LogitTransform& transform);

// To stdout if `path` is empty or "-".
absl::Status write_output(const std::string& path, const std::string& bytes);

}  // namespace grpojit::tools
