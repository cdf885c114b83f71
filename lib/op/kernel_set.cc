#include "lib/op/kernel_set.h"

namespace grpojit::op {

absl::StatusOr<LoadedFamily> load_family(Family family, const Problem& problem,
                                         const Config& config, jit::KernelCache& cache,
                                         jit::Device& device) {
  const Target& target = device.info().target;
  GRPOJIT_RETURN_IF_ERROR(check_config(family, problem, target, config));
  const Specialisation built = specialise(family, problem, target, config);
  GRPOJIT_ASSIGN_OR_RETURN(const auto* handles, cache.load(built.source, device));
  return LoadedFamily{*handles, config, built.threads, built.source.shared_bytes};
}

}  // namespace grpojit::op
