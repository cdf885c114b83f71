// What a shard of the vocabulary adds to the gradients of a call.
#pragma once

#include "lib/head/steps.h"

namespace grpojit::head {

// The buffer that the ranks will sum, addressed like the caller's hidden gradient.
abi::Field hidden_term_by_token(const Call& call, const Buffers& buffers);

// Zeroes the gradients of the padding, and sums the hidden gradient into the caller's.
void finish_shard_gradients(Steps& steps);

}  // namespace grpojit::head
