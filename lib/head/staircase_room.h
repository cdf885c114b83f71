// The memory that `gradient_tolerance` needs, and whether a call has it.
#pragma once

#include "lib/head/arena.h"
#include "lib/head/planner.h"

namespace grpojit::head {

inline bool wants_staircase(const Problem& problem) {
  return problem.has_tolerance && (problem.grad_input || problem.grad_weight);
}

// Whether a peaked policy would save more than the sorting costs, which is the same whatever H is.
bool repays_sorting(const Problem& problem, const Shape& shape, const Target& target);

// How finely the two GEMMs are cut: the rows, and the groups of columns, that share a cut.
struct StairBands {
  int rows;
  int groups;
};

StairBands stair_bands(const Problem& problem, const Target& target, Route route, int rows);

abi::StairRoom take_staircase(Arena& arena, const Problem& problem, const Target& target,
                              const Schedule& schedule);

// `exact` is the call's schedule without a tolerance. The room comes from what that leaves of the
// limit, or from smaller chunks where those give the log-probs the same bits.
Schedule with_staircase(const Call& call, const jit::DeviceInfo& device, const Budget& budget,
                        Route wanted, const Schedule& exact);

}  // namespace grpojit::head
