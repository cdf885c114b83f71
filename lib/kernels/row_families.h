// The families that work on rows of logits.
#pragma once

#include "lib/kernels/family.h"

namespace grpojit::kernels {

std::vector<Config> row_configs(Family family, const Problem& problem, const Target& target);
Specialisation specialise_rows(Family family, const Problem& problem, const Target& target,
                               const Config& config);

}  // namespace grpojit::kernels
