#pragma once

#include <absl/status/statusor.h>

#include <vector>

#include "grpojit/prewarm.h"

namespace grpojit {

inline constexpr int kMaxTensorParallel = 1024;

// Replaces each problem with those that the ranks of a split vocabulary meet. It covers both usual
// splits: torch.chunk's, which DTensor follows, and Megatron's, which first pads the vocabulary to
// a multiple of 128 for each rank.
absl::Status split_vocabularies(std::vector<PrewarmProblem>& problems, int ranks);

}  // namespace grpojit
