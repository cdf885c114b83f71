// Sizes a saved state for a compiler, which does not know the number of tokens.
#pragma once

#include "lib/head/plan/planner.h"

namespace grpojit::head {

// The range holds the request's tokens.
absl::StatusOr<op::SavedBound> bound_saved_state(const Request& request,
                                                 const jit::DeviceInfo& device,
                                                 const op::Constraints& constraints);

}  // namespace grpojit::head
