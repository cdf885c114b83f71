// The library's record of a saved state, in `SavedState::contents`.
#pragma once

#include "lib/head/call.h"
#include "lib/head/plan/schedule.h"

namespace grpojit::head {

// Notes among a backward's facts what its state holds.
void read_saved_state(Call& call);

// Fails unless a forward like this call, and with these choices, filled the state.
absl::Status check_saved_state(const Call& call, const Choices& choices);

void record_saved_state(const Call& call, const Choices& choices, bool succeeded);

}  // namespace grpojit::head
