// The steps of `sample` and `linear_sample`.
#pragma once

#include <vector>

#include "lib/head/steps.h"

namespace grpojit::head {

std::vector<kernels::Family> sampler_families(const Problem& problem, const Target& target,
                                              Route route);

void run_sampler(Steps& steps);

}  // namespace grpojit::head
