#include "lib/tune/compile_queue.h"

#include <thread>

#include "lib/base/errors.h"
#include "lib/base/fork_guard.h"

namespace grpojit::tune {

CompileQueue::~CompileQueue() {
  cancelled_ = true;
  if (last_generation_ == fork_generation()) last_.wait();
}

std::shared_future<void> CompileQueue::add(std::vector<jit::ModuleSource> sources,
                                           const jit::Device& device) {
  const std::lock_guard lock(mutex_);
  std::shared_future<void> before;
  if (last_generation_ == fork_generation()) {
    before = last_;
  } else if (cache_.may_compile()) {
    // An exit waits for compiles only once the compiler has finished one, so this thread makes the
    // first.
    device.compiler().compile("", device.info().target, /*listing=*/false).IgnoreError();
  }
  std::promise<void> done;
  const std::shared_future<void> result = done.get_future();
  std::thread([this, before, done = std::move(done), sources = std::move(sources),
               &compiler = device.compiler(), target = device.info().target]() mutable {
    if (before.valid()) before.wait();
    for (const jit::ModuleSource& source : sources) {
      // It also covers the locks of the cache and the log, which a fork would leave held.
      const ForkGuard guard;
      if (cancelled_ || !guard.admitted()) break;
      // Loading the module later meets the same failure, and reports it.
      static_cast<void>(
          at_boundary([&] { return to_public(cache_.compile_ahead(source, compiler, target)); }));
    }
    done.set_value();
  }).detach();
  last_generation_ = fork_generation();
  return last_ = result;
}

}  // namespace grpojit::tune
