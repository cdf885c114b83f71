// Sizes a saved state for a compiler, which does not know the number of tokens.
#pragma once

#include "lib/head/planner.h"

namespace grpojit::head {

// A saved state of `fixed_bytes + bytes_per_token * tokens` serves what the planner chooses to
// save, for any number of tokens in the range.
struct SavedBound {
  int64_t min_tokens = 0;
  int64_t max_tokens = 0;
  size_t fixed_bytes = 0;
  size_t bytes_per_token = 0;
};

// The range holds the call's tokens.
absl::StatusOr<SavedBound> bound_saved_state(const Call& call, const jit::DeviceInfo& device,
                                             const Budget& budget, Route wanted);

}  // namespace grpojit::head
