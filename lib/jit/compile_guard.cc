#include "lib/jit/compile_guard.h"

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <mutex>

namespace grpojit::jit {
namespace {

struct Gate {
  std::mutex mutex;
  std::condition_variable changed;
  int compiling = 0;
  int forking = 0;
  bool exiting = false;
};

Gate*& gate() {
  static Gate* current = [] {
    pthread_atfork(
        [] {
          std::unique_lock lock(gate()->mutex);
          ++gate()->forking;
          gate()->changed.wait(lock, [] { return gate()->compiling == 0; });
        },
        [] {
          const std::lock_guard lock(gate()->mutex);
          --gate()->forking;
          gate()->changed.notify_all();
        },
        // The old gate may count waiters that the child does not have.
        [] { gate() = new Gate; });
    return new Gate;
  }();
  return current;
}

}  // namespace

CompileGuard::CompileGuard() {
  std::unique_lock lock(gate()->mutex);
  gate()->changed.wait(lock, [] { return gate()->forking == 0; });
  admitted_ = !gate()->exiting;
  if (admitted_) ++gate()->compiling;
}

CompileGuard::~CompileGuard() {
  if (!admitted_) return;
  const std::lock_guard lock(gate()->mutex);
  --gate()->compiling;
  gate()->changed.notify_all();
}

void CompileGuard::wait_at_exit() {
  std::atexit([] {
    std::unique_lock lock(gate()->mutex);
    gate()->exiting = true;
    gate()->changed.wait(lock, [] { return gate()->compiling == 0; });
  });
}

int fork_generation() {
  static std::atomic<int> generation = 0;
  [[maybe_unused]] static const int kRegistered =
      pthread_atfork(nullptr, nullptr, [] { ++generation; });
  return generation;
}

}  // namespace grpojit::jit
