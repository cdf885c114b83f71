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
  // Whether a backward finds scores from its forward, whose memory is outside `limit`.
  bool has_kept_scores = false;
  // Whether a backward that starts from the inputs may follow, and must fit `limit` too.
  bool serves_backward = false;

  bool operator==(const Budget&) const = default;
};

// The largest value in [least, most] that `accepts`, given that `least` does.
template <typename Accepts>
int largest(int least, int most, Accepts accepts) {
  if (accepts(most)) return most;
  while (most - least > 1) {
    const int middle = least + (most - least) / 2;
    (accepts(middle) ? least : most) = middle;
  }
  return least;
}

// Ranks exchange statistics once, since their chunks need not agree.
inline bool needs_one_chunk(const Problem& problem) {
  return problem.saves_scores() || problem.sharded || problem.objective.entropy_quantile;
}

// For an operation with no GEMM, which has no choice of route.
absl::StatusOr<Schedule> plan_direct(const Problem& problem, const jit::DeviceInfo& device,
                                     const Shape& shape, const Budget& budget, Route wanted);

absl::StatusOr<Schedule> plan_linear(const Problem& problem, const jit::DeviceInfo& device,
                                     const Shape& shape, const Budget& budget, Route wanted);

// E·W does not depend on the upstream gradient, so the forward of a frozen head can do that GEMM
// too, a chunk at a time, and save only its result. This is the problem of such a forward.
Problem saving_hidden_gradient(Problem problem);
// Whether the scores do not fit, and chunks of them do.
bool prefers_hidden_gradient(const Problem& problem, const jit::DeviceInfo& device,
                             const Shape& shape, const Budget& budget, Route wanted);

// A plan's schedule, for a call with no more tokens than it was made for.
absl::StatusOr<Schedule> shrink_schedule(const Problem& problem, const Shape& shape,
                                         Schedule schedule);

// What it counts toward the limit.
size_t schedule_bytes(const Problem& problem, const jit::DeviceInfo& device, const Shape& shape,
                      const Schedule& schedule);

// The routes that the planner may take for this problem, whatever the shape and the budget.
std::vector<Route> possible_routes(const Problem& problem, const Target& target);

}  // namespace grpojit::head
