// The library's record in `SavedState::contents`.
#pragma once

#include <optional>

#include "lib/head/linear_pipeline.h"

namespace grpojit::head {

// The route of the forward that filled a backward call's saved state, if one has.
std::optional<Route> saved_route(const Call& call);

// Fails unless a forward like this call, on this route, filled the state.
absl::StatusOr<Saved> read_saved(const Call& call, Route route);

void write_saved(const Call& call, Route route, Saved held);

}  // namespace grpojit::head
