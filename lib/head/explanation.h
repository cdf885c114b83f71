// Puts the planner's choice, and its reason, into words.
#pragma once

#include <string>

#include "lib/head/planner.h"

namespace grpojit::head {

std::string explain_schedule(const Problem& problem, const jit::DeviceInfo& device,
                             const Shape& shape, const Schedule& schedule, size_t limit,
                             Route wanted);

}  // namespace grpojit::head
