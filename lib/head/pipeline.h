// The order of the steps of an operation on tokens, and the kernels that they need.
#pragma once

#include <vector>

#include "lib/head/steps.h"

namespace grpojit::head {

// The families that `run_tokens` may launch.
std::vector<kernels::Family> token_families(const Problem& problem, const Target& target,
                                            Route route);

// Queues the whole of a call, from logits or from hidden states.
void run_tokens(Steps& steps);

}  // namespace grpojit::head
