// Chooses a call's route and chunk sizes from the memory that it may use. Pure arithmetic.
#pragma once

#include <cstdint>
#include <vector>

#include "lib/head/buffers.h"
#include "lib/jit/device.h"

namespace grpojit::head {

struct Budget {
  size_t limit = SIZE_MAX;  // On the workspace and the saved state together.
  // The sizes of the buffers that the caller has already made.
  size_t workspace = SIZE_MAX;
  size_t saved = SIZE_MAX;
  bool may_fuse = true;

  bool operator==(const Budget&) const = default;
};

// For an operation with no GEMM, which has no choice of route.
absl::StatusOr<Schedule> plan_direct(const Problem& problem, const jit::DeviceInfo& device,
                                     const Shape& shape, const Budget& budget, Route wanted);

absl::StatusOr<Schedule> plan_linear(const Problem& problem, const jit::DeviceInfo& device,
                                     const Shape& shape, const Budget& budget, Route wanted);

// A saved state of `fixed_bytes + bytes_per_token * tokens` serves the route that `plan_linear`
// takes, for any number of tokens in the range.
struct SavedBound {
  int64_t min_tokens = 0;
  int64_t max_tokens = 0;
  size_t fixed_bytes = 0;
  size_t bytes_per_token = 0;
};

// The range holds the tokens of `shape`.
absl::StatusOr<SavedBound> bound_saved_state(const Problem& problem, const jit::DeviceInfo& device,
                                             const Shape& shape, const Budget& budget,
                                             Route wanted);

// A plan's schedule, for a call with no more tokens than it was made for.
absl::StatusOr<Schedule> shrink_schedule(const Problem& problem, const Shape& shape,
                                         Schedule schedule);

// What it counts toward the limit.
size_t schedule_bytes(const Problem& problem, const jit::DeviceInfo& device, const Shape& shape,
                      const Schedule& schedule);

// The routes that the planner may take for this problem, whatever the shape and the budget.
std::vector<Route> possible_routes(const Problem& problem, const Target& target);

}  // namespace grpojit::head
