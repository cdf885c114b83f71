// The families behind `gradient_tolerance`.

#include "lib/head/families.h"

#include "lib/gemm/tiles.h"
#include "lib/head/kernels.h"
#include "lib/head/routes.h"

namespace grpojit::head::family {
namespace {

// Two blocks on a multiprocessor leave a thread 64 registers, in which some of these kernels spill
// on sm_80 and sm_100. One block still has enough loads in flight.
std::vector<op::Config> sorting_configs(const op::Problem& /*problem*/, const Target& target) {
  if (!target.is_gpu) return {op::Config{}};
  return {{.threads = abi::kStairThreads, .blocks = target.has_wgmma ? 2 : 1}};
}

void define_gradient(op::SourceBuilder& source) {
  source.dtype("Gradient", operand_dtype(source.problem<Problem>(), source.target));
}

void define_copies(op::SourceBuilder& source) {
  define_gradient(source);
  define_model(source);
}

// The tuner's random inputs leave nothing out, so it could not tell configs apart. There is no
// pacing: tiles of unequal length end at different times, and at each end all would wait.
std::vector<op::Config> stair_gemm_configs(const op::Problem& /*problem*/,
                                           const Target& /*target*/) {
  return {gemm::large_tiles(/*group=*/2, /*pace=*/0)};
}

void define_hidden_stairs(op::SourceBuilder& source) {
  gemm::define_gemm(source, "hidden_stairs_gemm", "head/tolerance/stair_epilogues.h",
                    "HiddenStairsEpilogue");
}

void define_weight_stairs(op::SourceBuilder& source) {
  gemm::define_gemm(source, "weight_stairs_gemm", "head/tolerance/stair_epilogues.h",
                    "WeightStairsEpilogue");
}

}  // namespace

constexpr op::FamilyInfo kStairOrder{
    .name = "stair_order",
    .kernels = GRPOJIT_KERNELS_OF(kStairOrder),
    .configs = sorting_configs,
    .define = define_gradient,
    .headers = {"head/tolerance/row_order.h", "head/tolerance/column_order.h"}};
constexpr op::FamilyInfo kStairCopies{.name = "stair_copies",
                                      .kernels = GRPOJIT_KERNELS_OF(kStairCopies),
                                      .configs = sorting_configs,
                                      .define = define_copies,
                                      .headers = {"head/tolerance/permute.h"}};
constexpr op::FamilyInfo kStairCuts{.name = "stair_cuts",
                                    .kernels = GRPOJIT_KERNELS_OF(kStairCuts),
                                    .configs = sorting_configs,
                                    .define = define_gradient,
                                    .headers = {"head/tolerance/cuts.h"}};
constexpr op::FamilyInfo kHiddenStairs{.name = "hidden_stairs",
                                       .kernels = GRPOJIT_KERNELS_OF(kHiddenStairs),
                                       .configs = stair_gemm_configs,
                                       .define = define_hidden_stairs};
constexpr op::FamilyInfo kWeightStairs{.name = "weight_stairs",
                                       .kernels = GRPOJIT_KERNELS_OF(kWeightStairs),
                                       .configs = stair_gemm_configs,
                                       .define = define_weight_stairs};

}  // namespace grpojit::head::family
