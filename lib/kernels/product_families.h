// The families that share a tensor-core main loop.
#pragma once

#include "lib/kernels/family.h"

namespace grpojit::kernels {

std::vector<Config> product_configs(Family family, const Problem& problem, const Target& target);
Specialisation specialise_product(Family family, const Problem& problem, const Target& target,
                                  const Config& config);

}  // namespace grpojit::kernels
