// The steps for log_sum_sq_probs, mean_logits and is_top1.
#pragma once

#include "lib/head/run/steps.h"

namespace grpojit::head {

// After the rows' statistics. `logits` has a row for each of `rows`, or is laid out like the batch
// if `rows` is empty. It does nothing unless one of the three is wanted.
void sum_extras(Steps& steps, const abi::RowList& rows, const abi::Field& logits);

// For all tokens, at the end of a forward.
void publish_extras(Steps& steps);

}  // namespace grpojit::head
