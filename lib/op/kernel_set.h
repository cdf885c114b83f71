// The loaded kernels of a plan.
#pragma once

#include <map>
#include <vector>

#include "lib/op/family.h"

namespace grpojit::op {

struct LoadedFamily {
  std::vector<jit::KernelHandle> kernels;
  Config config;
  int threads = 0;
  int shared_bytes = 0;
};

using KernelSet = std::map<Family, LoadedFamily>;

// Call it inside the device's `enter`.
absl::StatusOr<LoadedFamily> load_family(Family family, const Problem& problem,
                                         const Config& config, jit::KernelCache& cache,
                                         jit::Device& device);

}  // namespace grpojit::op
