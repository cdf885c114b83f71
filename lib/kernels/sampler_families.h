#pragma once

#include "lib/kernels/family.h"

namespace grpojit::kernels {

std::vector<Config> sampler_product_configs(Family family, const Problem& problem,
                                            const Target& target);

Specialisation specialise_sampler(Family family, const Problem& problem, const Target& target,
                                  const Config& config);

}  // namespace grpojit::kernels
