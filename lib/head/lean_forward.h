// A lean forward that also computes the hidden gradient, a chunk of rows at a time, with the scores
// in the memory of the weight gradient. No fp32 sums of all rows are needed, and only the weight
// gradient's logits are computed again, so a batch of any length takes four GEMMs.
#pragma once

#include <optional>

#include "lib/head/lean_memory.h"

namespace grpojit::head {

// Its chunks. Empty if there is no room for them, or if the slabs of `memory` would be faster.
std::optional<Schedule> plan_hidden_gradient_chunks(const Steps& steps, const LeanMemory& memory);

void forward_with_hidden_gradient(Steps& steps, Products& products, const Schedule& chunks,
                                  Buffer room);

}  // namespace grpojit::head
