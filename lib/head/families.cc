#include "lib/head/families.h"

#include "lib/gemm/limb_product.h"
#include "lib/gemm/tiles.h"
#include "lib/head/kernels.h"
#include "lib/head/objective_source.h"
#include "lib/head/routes.h"

namespace grpojit::head {

void define_softcap(op::SourceBuilder& source) {
  source.flag("kSoftcap", source.problem<Problem>().softcap);
}

void define_model(op::SourceBuilder& source) {
  source.dtype("Model", source.problem<Problem>().dtype);
}

void define_logits(op::SourceBuilder& source) {
  define_softcap(source);
  source.flag("kBias", source.problem<Problem>().bias);
}

std::vector<op::Family> token_families(const Problem& problem, const Target& target, Route route) {
  if (problem.saves_hidden_gradient && problem.is_backward())
    return {family::kBatch, family::kMatrix};
  std::vector<op::Family> families{family::kBatch};
  const auto add = [&](op::Family wanted, bool needed) {
    if (needed) families.push_back(wanted);
  };
  const Route dense = dense_route(problem, target, route);
  const bool wgmma = uses_wgmma(dense);
  const bool fused_gradients = problem.has_gradient() && wgmma && !uses_library(target, dense);
  const bool one_pass = !wgmma && !is_lean(dense) && problem.is_one_pass();
  const bool merged = merges_chunk_objective(problem, route);
  const bool selects = problem.is_linear() && problem.has_gradient() && !merged;
  const bool cuts_chunks = merged && problem.objective.needs_sequence;
  add(family::kSelection, selects || cuts_chunks || problem.objective.entropy_quantile);
  add(family::kMatrix, dense != Route::kDirect || (problem.sharded && problem.has_gradient()));
  add(family::kShards, problem.sharded);
  add(family::kEntries, problem.has_entries());
  add(family::kSparseProducts, problem.has_entries() && problem.is_linear());
  add(family::kExtras, problem.extras.any());
  add(gemm::kLimbsFamily, dense != Route::kDirect && may_multiply_by_limbs(problem, target));
  add(family::kObjective, problem.is_loss() && !one_pass && !merged);
  add(family::kChunkObjective, merged);
  add(family::kRowOnePass, one_pass);
  add(family::kRowStatistics, !wgmma && !one_pass);
  add(family::kRowBackward, !wgmma && !one_pass && problem.has_gradient());
  add(family::kScoreRows, wgmma);
  add(family::kScores, wgmma);
  add(family::kSlabGradient, dense == Route::kLean && problem.has_gradient());
  add(family::kHiddenGradient, fused_gradients && problem.grad_input);
  add(family::kWeightGradient, fused_gradients && problem.grad_weight);
  const bool stairs = wants_staircase(problem) && problem.has_gradient() && !is_lean(dense);
  add(family::kStairOrder, stairs);
  add(family::kStairCopies, stairs);
  add(family::kStairCuts, stairs);
  add(family::kHiddenStairs, stairs && fused_gradients && problem.grad_input);
  add(family::kWeightStairs, stairs && fused_gradients && problem.grad_weight);
  return families;
}

namespace family {
namespace {

void define_objective(op::SourceBuilder& source) {
  add_objective(source, "Objective", source.problem<Problem>().objective);
}

// A block of sums is 256 columns wide, so these make their tiles smaller by rows.
std::vector<op::Config> logit_gemm_configs(const op::Problem& /*problem*/, const Target& target) {
  return gemm::tile_configs(
      target, {.cluster = 2, .tile_rows = 64, .tile_columns = 256, .stages = 5, .group = 16});
}

std::vector<op::Config> gradient_gemm_configs(const op::Problem& /*problem*/,
                                              const Target& target) {
  return gemm::tile_configs(
      target, {.cluster = 2, .tile_rows = 128, .tile_columns = 128, .stages = 6, .group = 8});
}

void define_scores(op::SourceBuilder& source) {
  const Extras& extras = source.problem<Problem>().extras;
  define_logits(source);
  source.flag("kSquares", extras.log_sum_sq_probs);
  source.flag("kMeanLogits", extras.mean_logits);
  source.flag("kTop1", extras.is_top1);
  gemm::define_gemm(source, "scores_gemm", "head/fused/scores_epilogue.h", "ScoresEpilogue");
}

const char* scores_variant(const op::Problem& compiled_in, Route route) {
  const auto& problem = std::any_cast<const Problem&>(compiled_in.constants);
  return route == Route::kFused && (problem.has_gradient() || problem.saved) ? " stored" : "";
}

void define_slab_gradient(op::SourceBuilder& source) {
  define_logits(source);
  gemm::define_gemm(source, "slab_gradient_gemm", "head/fused/slab_gradient_epilogue.h",
                    "SlabGradientEpilogue");
}

void define_hidden_gradient(op::SourceBuilder& source) {
  gemm::define_gemm(source, "hidden_gradient_gemm", "head/fused/gradient_epilogues.h",
                    "HiddenGradientEpilogue");
}

void define_weight_gradient(op::SourceBuilder& source) {
  gemm::define_gemm(source, "weight_gradient_gemm", "head/fused/gradient_epilogues.h",
                    "WeightGradientEpilogue");
}

}  // namespace

constexpr op::FamilyInfo kBatch{
    .name = "batch",
    .kernels = GRPOJIT_KERNELS_OF(kBatch),
    .configs = op::one_config<1024>,
    .headers = {"head/batch/prepare.h", "head/batch/live_sequences.h", "head/batch/upstream.h",
                "head/batch/publish.h", "head/batch/work_shares.h", "head/sparse/dense_rows.h"}};
constexpr op::FamilyInfo kSelection{.name = "selection",
                                    .kernels = GRPOJIT_KERNELS_OF(kSelection),
                                    .configs = op::one_config<1024>,
                                    .headers = {"head/batch/entropy_threshold.h",
                                                "head/batch/select.h", "head/batch/cut_chunks.h"}};
constexpr op::FamilyInfo kMatrix{.name = "matrix",
                                 .kernels = GRPOJIT_KERNELS_OF(kMatrix),
                                 .configs = op::one_config<256, 4>,
                                 .headers = {"head/matrix.h"}};
constexpr op::FamilyInfo kObjective{.name = "objective",
                                    .kernels = GRPOJIT_KERNELS_OF(kObjective),
                                    .configs = op::one_config<1024>,
                                    .define = define_objective,
                                    .headers = {"head/batch/objective_kernel.h"}};
constexpr op::FamilyInfo kShards{.name = "shards",
                                 .kernels = GRPOJIT_KERNELS_OF(kShards),
                                 .configs = op::one_config<256>,
                                 .headers = {"head/shards.h"}};
constexpr op::FamilyInfo kEntries{.name = "entries",
                                  .kernels = GRPOJIT_KERNELS_OF(kEntries),
                                  .configs = op::one_config<abi::kEntryThreads, 8>,
                                  .headers = {"head/sparse/logprobs.h", "head/sparse/gradients.h"}};
constexpr op::FamilyInfo kSparseProducts{.name = "sparse_products",
                                         .kernels = GRPOJIT_KERNELS_OF(kSparseProducts),
                                         .configs = op::one_config<abi::kEntryThreads, 6>,
                                         .define = define_model,
                                         .headers = {"head/sparse/sparse_products.h"}};
constexpr op::FamilyInfo kExtras{.name = "extras",
                                 .kernels = GRPOJIT_KERNELS_OF(kExtras),
                                 .configs = op::one_config<256, 4>,
                                 .headers = {"head/extras.h"}};

// The rest serve the tensor-core routes.
constexpr op::FamilyInfo kScoreRows{.name = "score_rows",
                                    .kernels = GRPOJIT_KERNELS_OF(kScoreRows),
                                    .configs = op::one_config<abi::kScoreRowThreads, 3>,
                                    .define = define_softcap,
                                    .headers = {"head/fused/pack_rows.h"}};
constexpr op::FamilyInfo kChunkObjective{.name = "chunk_objective",
                                         .kernels = GRPOJIT_KERNELS_OF(kChunkObjective),
                                         .configs = op::one_config<1024>,
                                         .define = define_objective,
                                         .headers = {"head/batch/chunk_objective.h"}};
constexpr op::FamilyInfo kScores{.name = "scores",
                                 .kernels = GRPOJIT_KERNELS_OF(kScores),
                                 .configs = logit_gemm_configs,
                                 .define = define_scores,
                                 .variant = scores_variant};
constexpr op::FamilyInfo kSlabGradient{.name = "slab_gradient",
                                       .kernels = GRPOJIT_KERNELS_OF(kSlabGradient),
                                       .configs = logit_gemm_configs,
                                       .define = define_slab_gradient};
constexpr op::FamilyInfo kHiddenGradient{.name = "hidden_gradient",
                                         .kernels = GRPOJIT_KERNELS_OF(kHiddenGradient),
                                         .configs = gradient_gemm_configs,
                                         .define = define_hidden_gradient};
constexpr op::FamilyInfo kWeightGradient{.name = "weight_gradient",
                                         .kernels = GRPOJIT_KERNELS_OF(kWeightGradient),
                                         .configs = gradient_gemm_configs,
                                         .define = define_weight_gradient};

}  // namespace family
}  // namespace grpojit::head
