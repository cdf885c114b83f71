#pragma once

#include "lib/jit/kernel_cache.h"

namespace grpojit::tools {

// Runs `work`, which queues on the default stream, while a kernel on another stream holds `held`
// multiprocessors, as an overlapped collective does. Waits for both. `work` must load no kernel,
// since the driver may then wait for the other stream. Call it inside the GPU's `enter`.
absl::Status while_crowded(jit::KernelCache& cache, jit::Device& device, int held,
                           absl::FunctionRef<absl::Status()> work);

}  // namespace grpojit::tools
