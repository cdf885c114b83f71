#include "lib/jit/parallel.h"

#include <sched.h>

#include <atomic>
#include <functional>
#include <future>

namespace grpojit::jit {

int available_processors() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

void run_jobs(size_t count, int jobs, absl::FunctionRef<void(size_t)> work) {
  std::atomic<size_t> next = 0;
  // Each thread starts one more while work is left, so a short loop starts few.
  const std::function<void(int)> drain = [&](int threads) {
    size_t index = next++;
    // With both policies, a helper that gets no thread runs in `get`.
    std::future<void> helper;
    if (threads > 1 && index + 1 < count)
      helper = std::async(std::launch::async | std::launch::deferred, drain, threads - 1);
    for (; index < count; index = next++) work(index);
    if (helper.valid()) helper.get();
  };
  drain(jobs);
}

void run_loop(size_t count, absl::FunctionRef<void(size_t)> work) {
  const auto alone_until = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  size_t done = 0;
  while (done < count && std::chrono::steady_clock::now() < alone_until) work(done++);
  if (done < count)
    run_jobs(count - done, available_processors(), [&](size_t i) { work(done + i); });
}

}  // namespace grpojit::jit
