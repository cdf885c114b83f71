#include "lib/host/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#include "lib/base/fork_guard.h"
#include "lib/jit/parallel.h"

namespace grpojit::host {
namespace {

// Serves one loop at a time. Never destroyed, so an exit has no threads to join.
class ThreadPool {
 public:
  void run(int64_t count, absl::FunctionRef<void(int64_t)> work) {
    std::call_once(started_, [this] { start_threads(); });
    std::atomic<int64_t> next = 0;
    const int64_t grain = std::max<int64_t>(count / (8 * int64_t{threads_}), 1);
    const auto drain = [&] {
      for (int64_t begin = next.fetch_add(grain); begin < count; begin = next.fetch_add(grain)) {
        for (int64_t index = begin; index < std::min(begin + grain, count); ++index) work(index);
      }
    };
    const std::unique_lock turn(turn_, std::try_to_lock);
    if (!turn.owns_lock()) return drain();

    const absl::FunctionRef<void()> job = drain;
    std::unique_lock lock(mutex_);
    job_ = &job;
    ++generation_;
    lock.unlock();
    posted_.notify_all();
    drain();
    lock.lock();
    job_ = nullptr;
    left_.wait(lock, [this] { return helping_ == 0; });
  }

 private:
  void start_threads() {
    try {
      for (; threads_ < jit::available_processors(); ++threads_)
        std::thread([this] { help(); }).detach();
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads will do.
    }
  }

  [[noreturn]] void help() {
    std::unique_lock lock(mutex_);
    for (uint64_t seen = 0;;) {
      posted_.wait(lock, [&] { return job_ != nullptr && generation_ != seen; });
      seen = generation_;
      const absl::FunctionRef<void()> job = *job_;
      ++helping_;
      lock.unlock();
      job();
      lock.lock();
      if (--helping_ == 0) left_.notify_one();
    }
  }

  std::once_flag started_;
  int threads_ = 1;
  std::mutex turn_;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable left_;
  const absl::FunctionRef<void()>* job_ = nullptr;
  uint64_t generation_ = 0;
  int helping_ = 0;
};

ThreadPool*& pool() {
  return made_once([] {
    pthread_atfork(nullptr, nullptr, [] { pool() = new ThreadPool; });
    return new ThreadPool;
  });
}

}  // namespace

void parallel_for(int64_t count, absl::FunctionRef<void(int64_t)> work) {
  if (count == 1) return work(0);
  if (count > 1) pool()->run(count, work);
}

}  // namespace grpojit::host
