// Compiles and loads the configs that a request wants.
#pragma once

#include "lib/tune/race.h"
#include "lib/tune/request.h"

namespace grpojit::tune {

using FamilyConfigs = std::vector<std::pair<op::Family, op::Config>>;

inline std::vector<op::Config> configs_for(const Request& request, op::Family family) {
  return family->configs(request.plan.problem, request.device.info().target);
}

// Every config of these families, and then the tuner's own kernels.
FamilyConfigs configs_to_tune(const Request& request, const std::vector<op::Family>& families);

// In parallel. A config fails with NotFound if it may not be compiled, and with FailedPrecondition
// if the stream's share of the GPU is too small for its clusters.
std::vector<absl::StatusOr<op::LoadedFamily>> load_all(const Request& request,
                                                       const FamilyConfigs& wanted,
                                                       jit::KernelCache& cache);

// `first_choice`; or, if it failed in one of those two ways, the best guess that does not.
absl::StatusOr<op::LoadedFamily> or_another_config(absl::StatusOr<op::LoadedFamily> first_choice,
                                                   const Request& request, op::Family family,
                                                   jit::KernelCache& cache);

// Of the families that have more than one config to be had.
std::vector<Contest> load_contests(const Request& request, const std::vector<op::Family>& families,
                                   jit::KernelCache& cache);

}  // namespace grpojit::tune
