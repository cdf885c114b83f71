// Makes green contexts, for the tests and the benchmark. The library only runs in its callers'.
#pragma once

#include <absl/status/statusor.h>

#include "lib/jit/device.h"

namespace grpojit::cuda {

// A partition of a GPU's multiprocessors, and a stream in it. Both last as long as the process.
struct GreenContext {
  jit::Stream stream = nullptr;
  int multiprocessors = 0;
};

enum class Share : uint8_t {
  kMost,  // Whole groups of 8 multiprocessors, which can run large clusters: 120 of an H100's 132.
  kLeftover,  // The 8 to 15 others, which are scattered over the card.
};

// Whether the driver and the build's headers are of CUDA 12.5 or later.
bool has_green_contexts();

// Call it inside the device's `enter`.
absl::StatusOr<GreenContext> make_green_context(const jit::DeviceInfo& info, Share share);

}  // namespace grpojit::cuda
