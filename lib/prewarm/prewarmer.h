#pragma once

#include <mutex>

#include "grpojit/prewarm.h"
#include "lib/jit/kernel_cache.h"

namespace grpojit {

// Runs a runtime's prewarms, each on threads of its own. Thread-safe.
class Prewarmer {
 public:
  explicit Prewarmer(jit::KernelCache& cache) : cache_(cache) {}
  // Cancels them, and waits for the compiles under way.
  ~Prewarmer();
  Prewarmer(const Prewarmer&) = delete;
  Prewarmer& operator=(const Prewarmer&) = delete;

  absl::StatusOr<Prewarm> start(const Manifest& manifest, const PrewarmOptions& options);

 private:
  jit::KernelCache& cache_;
  std::mutex mutex_;
  std::vector<Prewarm> started_;
};

}  // namespace grpojit
