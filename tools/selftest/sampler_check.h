#pragma once

#include "lib/runtime/engine.h"

namespace grpojit::tools {

// Draws with and without a filter, and holds the log-probs to float64's and to the trainer's bits.
absl::Status check_sampler(Route route, const RuntimeOptions& runtime, jit::Device& device);

}  // namespace grpojit::tools
