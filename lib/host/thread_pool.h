#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>

namespace grpojit::host {

// Calls `work` for each index, on the caller's thread and on a pool's idle ones. A forked child
// gets a new pool.
void parallel_for(int64_t count, absl::FunctionRef<void(int64_t)> work);

}  // namespace grpojit::host
