// The memory that `gradient_tolerance` needs, and whether a call has it.
#pragma once

#include "lib/head/plan/schedule.h"
#include "templates/head/abi/staircase.h"

namespace grpojit::head {

// Whether a peaked policy would save more than the sorting costs, which is the same whatever H is.
bool repays_sorting(const Problem& problem, const Shape& shape, const Target& target);

// How finely the two GEMMs are cut: the rows, and the groups of columns, that share a cut.
struct StairBands {
  int rows;
  int groups;
};

StairBands stair_bands(const Problem& problem, const Target& target, Route route, int rows);

abi::StairRoom take_staircase(op::Arena& arena, const Problem& problem, const Target& target,
                              const Schedule& schedule);

// The schedule of `choices`, with room to sort if that pays. The room comes from what the schedule
// leaves of the limit, or from smaller chunks where those give the log-probs the same bits.
Schedule with_staircase(const Choices& choices, const jit::DeviceInfo& device,
                        const Budget& budget);

}  // namespace grpojit::head
