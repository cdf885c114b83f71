// What a shard of the vocabulary adds to the gradients of a call.
#pragma once

#include "lib/head/run/steps.h"

namespace grpojit::head {

// Zeroes the gradients of the padding, and sums the hidden gradient into the caller's.
void finish_shard_gradients(Steps& steps);

}  // namespace grpojit::head
