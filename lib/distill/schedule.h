// Chooses the schedule that fits the memory and moves the fewest bytes.
#pragma once

#include "lib/distill/layout.h"

namespace grpojit::distill {

absl::StatusOr<Schedule> choose_schedule(const Request& request, const Target& target,
                                         const op::Constraints& constraints);

// Of what `choose_schedule` has a forward save.
op::SavedBound bound_state(Request request, const Target& target,
                           const op::Constraints& constraints);

}  // namespace grpojit::distill
