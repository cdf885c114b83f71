#pragma once

#include "tools/bench/trials.h"

namespace grpojit::tools {

// `linear_sample` with and without top-p, against the bare product. On a GPU each is a CUDA graph.
std::vector<Trial> sampler_trials(int tokens);

}  // namespace grpojit::tools
