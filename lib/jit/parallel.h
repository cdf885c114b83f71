#pragma once

#include <absl/functional/function_ref.h>

#include <cstddef>

namespace grpojit::jit {

// The processors that this process may run on.
int available_processors();

// Calls `work` for each index, on up to `jobs` threads that end before this returns. An exception
// from `work` is rethrown here.
void run_jobs(size_t count, int jobs, absl::FunctionRef<void(size_t)> work);

}  // namespace grpojit::jit
