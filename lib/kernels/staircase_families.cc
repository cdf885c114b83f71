#include "lib/kernels/staircase_families.h"

#include "lib/kernels/product_families.h"
#include "lib/kernels/source_builder.h"

namespace grpojit::kernels {

Specialisation specialise_staircase(Family family, const Problem& problem, const Target& target,
                                    const Config& config) {
  SourceBuilder source(family, config.threads, config.blocks);
  source.dtype("Gradient", operand_dtype(problem, target));
  if (family == Family::kStairOrder) {
    source.include("common/staircase/row_order.h");
    source.include("common/staircase/column_order.h");
  }
  if (family == Family::kStairCuts) source.include("common/staircase/cuts.h");
  if (family == Family::kStairCopies) {
    source.dtype("Model", problem.dtype);
    source.include("common/staircase/permute.h");
  }
  return std::move(source).finish();
}

// Two blocks on a multiprocessor leave a thread 64 registers, in which some of these kernels spill
// on sm_80 and sm_100. One block still has enough loads in flight.
std::vector<Config> staircase_configs(Family /*family*/, const Problem& /*problem*/,
                                      const Target& target) {
  if (!target.is_gpu) return {Config{}};
  return {{.threads = abi::kStairThreads, .blocks = target.has_wgmma ? 2 : 1}};
}

// The tuner's random inputs leave nothing out, so it could not tell configs apart.
std::vector<Config> stair_product_configs(Family family, const Problem& problem,
                                          const Target& target) {
  Config config = product_configs(family, problem, target).front();
  config.group = 2;
  // Tiles of unequal length end at different times, and at each end all would wait for an epilogue.
  config.pace = 0;
  return {config};
}

}  // namespace grpojit::kernels
