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

struct CacheLocation {
  std::optional<std::string> cache_dir;

  // Warnings go to stderr.
  RuntimeOptions runtime_options() const;
};

struct CommonOptions : CacheLocation {
  std::string device = "auto";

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
  std::string rollout;
  int rounds = 11;
  double sample_seconds = 0.01;  // Long enough to hide the wait for the first launch.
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
  bool with_tolerance = false;
  std::string family;
  std::string config;
  std::string format = "summary";
  std::string out;
};
absl::Status emit_command(const EmitOptions& options);

// Problems from a manifest, from model configs or from sizes, each with every listed variation.
struct ProblemOptions {
  std::string manifest;
  std::vector<std::string> models;
  std::vector<int> vocabs;
  std::vector<int> hiddens;
  std::vector<std::string> dtypes;
  std::vector<std::string> loss_types;
  std::vector<std::string> settings;
  bool bias = false;
  bool softcap = false;
  int tensor_parallel = 1;

  absl::StatusOr<Manifest> to_manifest() const;
};

struct PrewarmCommandOptions : CacheLocation, ProblemOptions {
  std::vector<std::string> archs;
  int jobs = 0;
  bool json = false;
};
absl::Status prewarm_command(const PrewarmCommandOptions& options);

struct TuneOptions : CommonOptions, ProblemOptions {
  std::vector<std::string> ops;
  std::vector<int> tokens{64, 256, 1024, 4096, 8192};
  std::string route = "auto";
  std::string workspace_limit;
  std::optional<double> seconds;
};
absl::Status tune_command(const TuneOptions& options);

struct CacheOptions : CacheLocation {
  std::string action;
  std::string bundle;
  std::string max_size;
  bool json = false;
};
absl::Status cache_command(const CacheOptions& options);

absl::Status doctor_command(const CacheLocation& options);

struct ConfigOptions {
  bool cmake_dir = false;
  bool include_dir = false;
  bool lib_dir = false;
};
absl::Status config_command(const ConfigOptions& options);

struct SelftestOptions : CommonOptions {
  int deadline = 300;
  std::string rehearsal;
  bool as_child = false;
};
absl::Status selftest_command(const SelftestOptions& options);

absl::StatusOr<PlanOptions> parse_plan_options(const CommonOptions& options,
                                               const std::string& route,
                                               const std::string& workspace_limit);

// Applies each "name=value".
absl::Status apply_settings(const std::vector<std::string>& settings, Objective& objective,
                            LogitTransform& transform);

// To stdout if `path` is empty or "-".
absl::Status write_output(const std::string& path, const std::string& bytes);

}  // namespace grpojit::tools
