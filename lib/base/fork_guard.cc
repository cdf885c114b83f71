#include "lib/base/fork_guard.h"

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <mutex>

namespace grpojit {
namespace {

struct Gate {
  std::mutex mutex;
  std::condition_variable changed;
  int holders = 0;
  int forking = 0;
  bool exiting = false;
};

std::atomic<int> generation = 0;
thread_local int held_by_this_thread = 0;

Gate*& gate() {
  static Gate* current = [] {
    ForkGuard::wait_at_fork();
    return new Gate;
  }();
  return current;
}

// A fork could otherwise come while the gate itself is being made.
[[maybe_unused]] const Gate* const kMadeAtLoad = gate();

}  // namespace

ForkGuard::ForkGuard() {
  std::unique_lock lock(gate()->mutex);
  // A fork is already waiting for this thread's outer guard.
  gate()->changed.wait(lock, [] { return gate()->forking == 0 || held_by_this_thread > 0; });
  admitted_ = !gate()->exiting;
  if (!admitted_) return;
  ++gate()->holders;
  ++held_by_this_thread;
}

ForkGuard::~ForkGuard() {
  if (!admitted_) return;
  const std::lock_guard lock(gate()->mutex);
  --gate()->holders;
  --held_by_this_thread;
  gate()->changed.notify_all();
}

void ForkGuard::wait_at_fork() {
  pthread_atfork(
      [] {
        std::unique_lock lock(gate()->mutex);
        ++gate()->forking;
        gate()->changed.wait(lock, [] { return gate()->holders == 0; });
      },
      [] {
        const std::lock_guard lock(gate()->mutex);
        --gate()->forking;
        gate()->changed.notify_all();
      },
      // The old gate may count waiters that the child does not have.
      [] {
        gate() = new Gate;
        ++generation;
      });
}

void ForkGuard::wait_at_exit() {
  std::atexit([] {
    std::unique_lock lock(gate()->mutex);
    gate()->exiting = true;
    gate()->changed.wait(lock, [] { return gate()->holders == 0; });
  });
}

int fork_generation() { return generation; }

}  // namespace grpojit
