// What the two losses share: from the objective and the rollout to the kernels' `abi::Loss`.
#pragma once

#include "lib/head/call_checker.h"

namespace grpojit::head {

// Refuses packed tokens that are not cut into sequences. Call it before the tensors are taken.
void require_sequences(CallChecker& checker, tensor::Id rows);

// Call it once the tensors have been taken.
void take_loss(CallChecker& checker);
// The part of that which weighs the tokens: the aggregations, the counts and `loss_scale`.
void take_token_weights(CallChecker& checker);

}  // namespace grpojit::head
