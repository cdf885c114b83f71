#pragma once

#include <atomic>
#include <future>
#include <mutex>
#include <vector>

#include "lib/jit/kernel_cache.h"

namespace grpojit::tune {

// Compiles modules into the kernel cache, one at a time, on another thread. That thread never calls
// the driver, so it cannot disturb a graph's capture. Thread-safe.
class CompileQueue {
 public:
  explicit CompileQueue(jit::KernelCache& cache) : cache_(cache) {}
  // Drops what has not begun, and waits for the compile under way.
  ~CompileQueue();
  CompileQueue(const CompileQueue&) = delete;
  CompileQueue& operator=(const CompileQueue&) = delete;

  // The result is ready once each has compiled or failed.
  std::shared_future<void> add(std::vector<jit::ModuleSource> sources, const jit::Device& device);

 private:
  jit::KernelCache& cache_;
  std::atomic<bool> cancelled_ = false;
  std::mutex mutex_;
  std::shared_future<void> last_;
  int last_generation_ = -1;  // The child of a fork has none of its parent's threads.
};

}  // namespace grpojit::tune
