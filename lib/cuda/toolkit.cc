#include "lib/cuda/toolkit.h"

#include <dlfcn.h>

#include <algorithm>

#include "lib/base/errors.h"

namespace grpojit::cuda {
namespace {

bool is_loaded(const std::string& name) {
  void* handle = dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (handle != nullptr) dlclose(handle);
  return handle != nullptr;
}

std::vector<std::string> search_prefixes() {
  if (const std::string only = environment_variable("GRPOJIT_CUDA_LIB_DIR"); !only.empty()) {
    return {only + "/"};
  }
  std::vector<std::string> prefixes{""};
  for (const std::string& root : {environment_variable("CUDA_HOME"), std::string("/usr/local/cuda"),
                                  std::string(GRPOJIT_BUILD_CUDA_ROOT)}) {
    if (root.empty()) continue;
    prefixes.push_back(root + "/lib64/");
    prefixes.push_back(root + "/lib/");
  }
  return prefixes;
}

}  // namespace

absl::StatusOr<SharedLibrary> open_toolkit_library(std::string_view stem) {
  std::vector<std::string> candidates;
  for (const std::string& prefix : search_prefixes()) {
    for (const int major : {13, 12})
      candidates.push_back(concat(prefix, "lib", stem, ".so.", major));
  }
  std::ranges::stable_partition(
      candidates, [](const std::string& name) { return name[0] != '/' && is_loaded(name); });
  absl::StatusOr<SharedLibrary> library = SharedLibrary::open(candidates);
  if (library.ok()) return library;
  return absl::UnavailableError(concat("cannot load lib", stem, " (", library.status().message(),
                                       "); install CUDA 12 or 13, or set GRPOJIT_CUDA_LIB_DIR"));
}

}  // namespace grpojit::cuda
