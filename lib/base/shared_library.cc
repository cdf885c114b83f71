#include "lib/base/shared_library.h"

#include <dlfcn.h>
#include <link.h>

#include <cstdlib>
#include <filesystem>

#include "lib/base/errors.h"

namespace grpojit {

SharedLibrary::SharedLibrary(void* handle) : handle_(handle) {
  link_map* map = nullptr;
  if (dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0) path_ = map->l_name;
}

absl::StatusOr<SharedLibrary> SharedLibrary::open(const std::vector<std::string>& candidates) {
  std::string reason;
  for (const std::string& candidate : candidates) {
    if (void* handle = dlopen(candidate.c_str(), RTLD_NOW | RTLD_LOCAL))
      return SharedLibrary(handle);
    // A file that is there but does not load says more than one that is missing.
    std::error_code ignored;
    if (reason.empty() || std::filesystem::exists(candidate, ignored)) reason = dlerror();
  }
  return absl::UnavailableError(reason);
}

void* SharedLibrary::find(const char* name) {
  void* symbol = dlsym(handle_, name);
  if (symbol == nullptr) status_.Update(absl::UnavailableError(concat(path_, " lacks ", name)));
  return symbol;
}

std::string own_directory() {
  Dl_info info{};
  link_map* map = nullptr;
  dladdr1(reinterpret_cast<void*>(&own_directory), &info, reinterpret_cast<void**>(&map),
          RTLD_DL_LINKMAP);
  // The loader leaves the executable's name empty.
  const char* path = map != nullptr && map->l_name[0] != '\0' ? map->l_name : "/proc/self/exe";
  std::error_code ignored;
  return std::filesystem::canonical(path, ignored).parent_path();
}

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace grpojit
