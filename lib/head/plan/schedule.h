// Chooses a call's route and chunk sizes from the memory that it may use. Pure arithmetic.
#pragma once

#include <cstdint>
#include <vector>

#include "lib/head/plan/layout.h"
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

absl::StatusOr<Schedule> choose_schedule(const Problem& problem, const jit::DeviceInfo& device,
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

// All that the planner has chosen for a request.
struct Choices {
  Request request;
  Problem problem;  // The request's, once it is settled what the saved state holds.
  Schedule schedule;
  Route wanted = Route::kAuto;
  size_t limit = SIZE_MAX;
  bool allow_tf32 = false;

  // A backward that reads its forward's state takes that route, whatever is wanted.
  bool follows_forward() const { return request.facts.held != Saved::kNothing && problem.saved; }
};

// What a forward with these choices leaves in its state.
inline Saved saved_by(const Choices& choices) {
  if (choices.problem.saves_hidden_gradient) return Saved::kHiddenGradient;
  const Schedule& schedule = choices.schedule;
  return is_lean(schedule.route) && schedule.kept_columns == 0 ? Saved::kStatistics
                                                               : Saved::kScores;
}

}  // namespace grpojit::head
