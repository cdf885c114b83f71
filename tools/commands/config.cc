#include <filesystem>

#include "lib/base/errors.h"
#include "lib/base/shared_library.h"
#include "tools/commands/commands.h"

namespace grpojit::tools {

absl::Status config_command(const ConfigOptions& options) {
  const std::filesystem::path prefix = std::filesystem::path(own_directory()).parent_path();
  std::string lines;
  for (const auto& [wanted, folder] :
       {std::pair(options.cmake_dir, "lib/cmake/grpojit"),
        std::pair(options.include_dir, "include"), std::pair(options.lib_dir, "lib")}) {
    if (!wanted) continue;
    std::error_code error;
    const std::filesystem::path found = canonical(prefix / folder, error);
    if (error) {
      return absl::NotFoundError(concat(
          "there is no ", (prefix / folder).string(),
          "; this command is not an installed one, so run cmake --install or use the wheel"));
    }
    lines += found.string() + "\n";
  }
  if (lines.empty()) return invalid("give --cmake-dir, --include-dir or --lib-dir");
  return write_output("", lines);
}

}  // namespace grpojit::tools
