// The steps of `sample` and `linear_sample`.
#pragma once

#include <vector>

#include "lib/head/planner.h"
#include "lib/head/steps.h"

namespace grpojit::head {

// For `sample`, whose rows go in chunks where their scratch memory would be large.
absl::StatusOr<Schedule> plan_sample(const Problem& problem, const jit::DeviceInfo& device,
                                     const Shape& shape, const Budget& budget, Route wanted);

std::vector<kernels::Family> sampler_families(const Problem& problem, const Target& target,
                                              Route route);

void run_sampler(Steps& steps);

}  // namespace grpojit::head
