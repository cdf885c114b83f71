#pragma once

#include <absl/functional/function_ref.h>

#include <cstddef>

namespace grpojit::jit {

// The processors that this process may run on.
int available_processors();

// Calls `work` for each index, on up to `jobs` threads. They end before this returns, so a fork has
// none to lose. An exception from `work` is rethrown here.
void run_jobs(size_t count, int jobs, absl::FunctionRef<void(size_t)> work);

// The same on every processor, for a loop that may be over sooner than a thread could start.
void run_loop(size_t count, absl::FunctionRef<void(size_t)> work);

}  // namespace grpojit::jit
