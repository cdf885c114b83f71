// What a forward saves for its backward, and the library's record of it in `SavedState::contents`.
#pragma once

#include <optional>

#include "lib/head/linear_pipeline.h"
#include "lib/head/planner.h"

namespace grpojit::head {

// The route of the forward that filled a backward call's saved state, if one has.
std::optional<Route> saved_route(const Call& call);

// Call it before planning. A frozen head whose scores do not fit saves its hidden gradient instead.
// What a filled state already holds is taken off the budget.
void settle_saved_state(Call& call, const jit::DeviceInfo& device, Budget& budget, Route wanted);
// The same for a call that runs a plan of this problem.
void follow_saved_state(Call& call, const Problem& planned);

// Fails unless a forward like this call, on this route, filled the state. It points
// `steps.buffers` at the scores that a lean forward kept.
absl::StatusOr<Saved> read_saved(Steps& steps);

void write_saved(const Call& call, Route route, int kept_columns, Saved held);

}  // namespace grpojit::head
