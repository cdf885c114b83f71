// What a shard of the vocabulary adds to the gradients of a call.
#pragma once

#include "lib/head/steps.h"

namespace grpojit::ops {

// The same call, with its hidden gradient going to the buffer that the ranks will sum.
Call with_hidden_term(const Call& call, const Buffers& buffers);

// Zeroes the gradients of the padding, and sums the hidden gradient into `grad_input`.
void finish_shard_gradients(Steps& steps, const abi::Field& grad_input);

}  // namespace grpojit::ops
