#pragma once

#include "lib/head/buffers.h"
#include "lib/jit/device.h"
#include "lib/kernels/kernel_set.h"

namespace grpojit::ops {

// Queues a whole call. Call it inside the device's `enter`.
absl::Status execute(const Call& call, const Schedule& schedule, const kernels::KernelSet& kernels,
                     jit::Device& device, const Launch& launch);

}  // namespace grpojit::ops
