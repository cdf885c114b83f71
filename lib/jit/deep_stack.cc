#include "lib/jit/deep_stack.h"

#include <pthread.h>

#include <future>

namespace grpojit::jit {

absl::Status run_on_deep_stack(absl::FunctionRef<void()> work) {
  constexpr size_t kStackBytes = size_t{128} << 20;  // Only the pages that it reaches take memory.
  using Task = std::packaged_task<void()>;
  Task task(work);
  const auto run = [](void* its_task) -> void* {
    (*static_cast<Task*>(its_task))();
    return nullptr;
  };
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  pthread_t thread{};
  const int error = pthread_create(&thread, &attributes, run, &task);
  pthread_attr_destroy(&attributes);
  if (error != 0) return absl::ErrnoToStatus(error, "cannot start a thread for the compiler");
  pthread_join(thread, nullptr);
  task.get_future().get();  // Passes on what `work` threw.
  return absl::OkStatus();
}

}  // namespace grpojit::jit
