// From a kernel's source to its loaded code: memory, then the store, then the compiler.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "cache/store.h"
#include "lib/jit/device.h"
#include "lib/jit/once_map.h"
#include "lib/jit/telemetry.h"

namespace grpojit::jit {

struct ModuleSource {
  std::string label;
  std::string text;
  std::vector<const char*> kernels;
  int shared_bytes = 0;
  bool has_user_code = false;
  bool uses_tensor_cores = false;

  Target compiled_for(Target target) const {
    if (uses_tensor_cores) target.compiler_arch = target.tensor_core_arch;
    return target;
  }
};

const std::string& templates_digest();

// Covers the source, every template, and the compiler's flags with the target.
cache::Key key_of(const ModuleSource& source, const Compiler& compiler, const Target& target);

// Thread-safe.
class KernelCache {
 public:
  KernelCache(cache::Store& store, Telemetry& telemetry, bool may_compile)
      : store_(store), telemetry_(telemetry), may_compile_(may_compile) {}

  // The handles of `source.kernels`, in order. NotFound if it would have to compile and may not.
  absl::StatusOr<const std::vector<KernelHandle>*> load(const ModuleSource& source, Device& device);

  struct Pinned {
    cache::Key key;
    size_t file_bytes;
    bool compiled;
  };

  // Brings the binary into memory, for a later `load`. It waits for no other thread's compile, so
  // its caller may hold a ForkGuard.
  absl::Status compile_ahead(const ModuleSource& source, const Compiler& compiler,
                             const Target& target);
  bool may_compile() const { return may_compile_; }

  // Leaves the binary in the writable directory, good for any compiler or none. This may always
  // compile.
  absl::StatusOr<Pinned> pin(const ModuleSource& source, const Compiler& compiler,
                             const Target& target);
  size_t size_limit() const { return store_.size_limit(); }

 private:
  absl::StatusOr<cache::Entry> find_or_compile(const cache::Key& key, const ModuleSource& source,
                                               const Compiler& compiler, const Target& target);
  absl::StatusOr<cache::Entry> compile(const cache::Key& key, const ModuleSource& source,
                                       const Compiler& compiler, const Target& target);

  cache::Store& store_;
  Telemetry& telemetry_;
  bool may_compile_;
  OnceMap<cache::Key, cache::Entry> binaries_;
  OnceMap<std::pair<cache::Key, const Device*>, std::vector<KernelHandle>> modules_;
};

}  // namespace grpojit::jit
