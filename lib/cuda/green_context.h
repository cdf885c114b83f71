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
  kTaken,  // At least the multiprocessors asked for, in groups that can run large clusters.
  kLeft,   // The others, which are scattered over the card.
};

// Call it inside the device's `enter`.
absl::StatusOr<GreenContext> make_green_context(int multiprocessors, Share share);

}  // namespace grpojit::cuda
