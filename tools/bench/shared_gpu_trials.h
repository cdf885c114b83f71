// Trials on a GPU that the call does not have to itself.
#pragma once

#include "tools/bench/trials.h"

namespace grpojit::tools {

// `alone` again: with multiprocessors held by another stream, against its floor in the same
// conditions, and in a green context of most of the card, against itself on the whole.
std::vector<Trial> shared_gpu_trials(const Trial& alone);

}  // namespace grpojit::tools
