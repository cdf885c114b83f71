// The loaded kernels of a plan.
#pragma once

#include <array>
#include <vector>

#include "lib/kernels/kernel_table.h"

namespace grpojit::kernels {

struct LoadedFamily {
  std::vector<jit::KernelHandle> kernels;
  Config config;
  int threads = 0;
  int shared_bytes = 0;
};

struct KernelSet {
  std::array<LoadedFamily, kFamilyCount> families;

  LoadedFamily& operator[](Family family) { return families[static_cast<size_t>(family)]; }
  const LoadedFamily& operator[](Family family) const {
    return families[static_cast<size_t>(family)];
  }
};

// Call it inside the device's `enter`.
absl::StatusOr<LoadedFamily> load_family(Family family, const Problem& problem,
                                         const Config& config, jit::KernelCache& cache,
                                         jit::Device& device);

}  // namespace grpojit::kernels
