#include "lib/base/shared_library.h"

#include <dlfcn.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "lib/base/errors.h"

namespace grpojit {

absl::StatusOr<SharedLibrary> SharedLibrary::open(const std::vector<std::string>& candidates) {
  std::string reason;
  for (const std::string& candidate : candidates) {
    if (void* handle = dlopen(candidate.c_str(), RTLD_NOW | RTLD_LOCAL))
      return SharedLibrary(handle, candidate);
    // A file that is there but does not load says more than one that is missing.
    std::error_code ignored;
    if (reason.empty() || std::filesystem::exists(candidate, ignored)) reason = dlerror();
  }
  return absl::UnavailableError(reason);
}

void* SharedLibrary::find(const char* name) {
  void* symbol = dlsym(handle_, name);
  if (Dl_info info{}; dladdr(symbol, &info) != 0) path_ = info.dli_fname;
  if (symbol == nullptr) status_.Update(absl::UnavailableError(concat(path_, " lacks ", name)));
  return symbol;
}

std::string own_directory() {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(&own_directory), &info);
  // For an executable, the loader gives only the name that it was started by.
  const bool is_program = std::strcmp(info.dli_fname, program_invocation_name) == 0;
  const char* path = is_program ? "/proc/self/exe" : info.dli_fname;
  std::error_code ignored;
  return std::filesystem::canonical(path, ignored).parent_path();
}

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace grpojit
