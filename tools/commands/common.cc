#include <absl/strings/numbers.h>

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "cache/files.h"
#include "lib/base/shared_library.h"
#include "lib/schema/names.h"
#include "tools/commands/commands.h"

namespace grpojit::tools {

RuntimeOptions CacheLocation::runtime_options() const {
  RuntimeOptions options{.cache_dir = cache_dir};
  if (!environment_variable("GRPOJIT_LOG").empty()) return options;
  options.log = [](LogLevel level, std::string_view message) {
    if (level == LogLevel::kWarning) std::cerr << "grpojit: warning: " << message << '\n';
  };
  return options;
}

absl::StatusOr<Device> CommonOptions::parse_device() const {
  const std::string name = normalise_name(device);
  if (name == "auto") return cuda_device_count() > 0 ? Device::cuda() : Device::cpu();
  if (name == "cpu") return Device::cpu();
  if (name == "cuda") return Device::cuda();
  int index = 0;
  if (name.starts_with("cuda:") && absl::SimpleAtoi(name.substr(name.find(':') + 1), &index) &&
      index >= 0) {
    return Device::cuda(index);
  }
  return invalid("--device is '", device, "'; wanted auto, cpu, cuda or cuda:N");
}

absl::StatusOr<PlanOptions> parse_plan_options(const CommonOptions& options,
                                               const std::string& route,
                                               const std::string& workspace_limit) {
  PlanOptions plan;
  GRPOJIT_ASSIGN_OR_RETURN(plan.route, parse_name<Route>("route", route));
  if (!workspace_limit.empty()) {
    GRPOJIT_ASSIGN_OR_RETURN(plan.workspace_limit,
                             parse_bytes("--workspace-limit", workspace_limit));
  }
  GRPOJIT_ASSIGN_OR_RETURN(plan.device, options.parse_device());
  return plan;
}

absl::Status apply_settings(const std::vector<std::string>& settings, Objective& objective,
                            LogitTransform& transform) {
  for (const std::string_view setting : settings) {
    const size_t equals = setting.find('=');
    if (equals == std::string_view::npos)
      return invalid("--set is '", setting, "'; wanted name=value");
    GRPOJIT_RETURN_IF_ERROR(from_public(
        set_option(setting.substr(0, equals), setting.substr(equals + 1), objective, transform)));
  }
  return absl::OkStatus();
}

absl::Status write_output(const std::string& path, const std::string& bytes) {
  if (path.empty() || path == "-") {
    return (std::cout << bytes << std::flush) ? absl::OkStatus()
                                              : cache::error_from_errno("write", "stdout");
  }
  // Renaming over a link, a pipe or a device would replace it.
  std::error_code ignored;
  const std::filesystem::file_status found = std::filesystem::symlink_status(path, ignored);
  if (!exists(found) || is_regular_file(found)) return cache::write_file_atomically(path, bytes);
  std::ofstream file(path, std::ios::binary);
  return (file << bytes << std::flush) ? absl::OkStatus() : cache::error_from_errno("write", path);
}

}  // namespace grpojit::tools
