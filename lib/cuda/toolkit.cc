#include "lib/cuda/toolkit.h"

#include <absl/strings/str_split.h>
#include <dlfcn.h>

#include <array>
#include <filesystem>

#include "lib/base/errors.h"
#include "lib/cuda/driver.h"

namespace grpojit::cuda {
namespace {

// A driver runs every toolkit of its own major version, and older ones.
bool driver_runs(int major) {
  const int driver = installed_driver_version();
  return driver == 0 || major <= driver / 1000;
}

bool is_loaded(const std::string& name) {
  void* handle = dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (handle != nullptr) dlclose(handle);
  return handle != nullptr;
}

std::vector<std::string> folders_in(const char* variable) {
  return absl::StrSplit(environment_variable(variable), ':', absl::SkipEmpty());
}

// An empty name stands for the loader's path.
std::vector<std::string> search_folders() {
  std::vector<std::string> folders = folders_in("GRPOJIT_CUDA_LIB_DIR");
  if (!folders.empty()) return folders;
  folders = folders_in("GRPOJIT_CUDA_LIB_PATH");
  folders.emplace_back();
  for (const std::string& root : {environment_variable("CUDA_HOME"), std::string("/usr/local/cuda"),
                                  std::string(GRPOJIT_BUILD_CUDA_ROOT)}) {
    if (root.empty()) continue;
    folders.push_back(root + "/lib64");
    folders.push_back(root + "/lib");
  }
  return folders;
}

std::vector<std::string> copies_of(const ToolkitPart& part) {
  const auto name = [&](int major) { return concat("lib", part.stem, ".so.", major); };
  std::vector<std::string> copies;
  std::vector<std::string> too_new;
  for (const std::string& folder : search_folders()) {
    const bool has_loaded_12 = folder.empty() && is_loaded(name(12)) && !is_loaded(name(13));
    for (const int major : has_loaded_12 ? std::array{12, 13} : std::array{13, 12})
      (driver_runs(major) ? copies : too_new)
          .push_back(std::filesystem::path(folder) / name(major));
  }
  copies.insert(copies.end(), too_new.begin(), too_new.end());
  return copies;
}

}  // namespace

absl::StatusOr<SharedLibrary> open_toolkit_library(const ToolkitPart& part) {
  absl::StatusOr<SharedLibrary> library = SharedLibrary::open(copies_of(part));
  if (library.ok()) return library;
  return absl::UnavailableError(concat("cannot load lib", part.stem, " (",
                                       library.status().message(), "); ", toolkit_cure(part)));
}

std::string toolkit_cure(const ToolkitPart& part) {
  const bool needs_12 = !driver_runs(13);
  return concat("pip install ", part.wheel, needs_12 ? "-cu12" : "", ", or name the folder of lib",
                part.stem, ".so.", needs_12 ? 12 : 13, " in GRPOJIT_CUDA_LIB_DIR");
}

absl::Status check_driver_runs(const ToolkitPart& part, int major) {
  if (driver_runs(major)) return absl::OkStatus();
  return absl::UnavailableError(
      concat("lib", part.stem, " is of CUDA ", major, ", and the driver only of ",
             version_text(installed_driver_version()), "; ", toolkit_cure(part)));
}

}  // namespace grpojit::cuda
