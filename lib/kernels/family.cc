#include "lib/kernels/family.h"

#include "lib/kernels/product_families.h"
#include "lib/kernels/row_families.h"
#include "lib/kernels/source_builder.h"

namespace grpojit::kernels {
namespace {

// The small kernels around the heavy ones have nothing worth tuning.
template <int kThreads, int kBlocks = 1>
std::vector<Config> one_config(Family /*family*/, const Problem& /*problem*/,
                               const Target& target) {
  return {target.is_gpu ? Config{.threads = kThreads, .blocks = kBlocks} : Config{}};
}

Specialisation specialise_helpers(Family family, const Problem& problem, const Target& /*target*/,
                                  const Config& config) {
  SourceBuilder source(family, config.threads, config.blocks);
  if (family == Family::kBatch) {
    for (const char* header : {"prepare", "upstream", "publish"})
      source.include(concat("common/", header, ".h"));
    source.kernels(kPrepareBatch, kLoadUpstream, kPublishLoss);
  } else if (family == Family::kSelection) {
    for (const char* header : {"entropy_threshold", "select", "cut_chunks"})
      source.include(concat("common/", header, ".h"));
    source.kernels(kFindEntropyThreshold, kSelectRows, kCutChunks);
  } else if (family == Family::kMatrix) {
    source.include("common/matrix.h");
    source.kernels(kGatherRows, kScatterRows, kConvertRows, kClearPaddingRows, kClearInactiveRows,
                   kMoveRows, kSumColumns, kSpreadRows, kScaleGradient);
  } else if (family == Family::kObjective) {
    source.objective("Objective", problem.objective);
    source.include("common/objective_kernel.h");
    source.kernels(kApplyObjective);
  } else if (family == Family::kAdvantages) {
    source.include("common/advantages.h");
    source.kernels(kGroupAdvantages);
  } else if (family == Family::kShards) {
    source.include("common/shards.h");
    source.kernels(kShareStatistics, kMergeStatistics);
  } else if (family == Family::kScratch) {
    source.include("common/scratch.h");
    source.kernels(kFillScratch, kHashScratch);
  } else {
    source.flag("kSoftcap", problem.softcap);
    source.include("cuda/score_rows.h");
    source.kernels(kAnchorRows, kFinishRows, kScaleRows, kDescribeRows);
  }
  return std::move(source).finish();
}

struct FamilyFunctions {
  decltype(configs_of)* configs;
  decltype(kernels::specialise)* specialise;
};

// In the order of `Family`.
constexpr FamilyFunctions kFamilies[kFamilyCount] = {
    {one_config<1024>, specialise_helpers},
    {one_config<1024>, specialise_helpers},
    {one_config<256, 4>, specialise_helpers},
    {one_config<1024>, specialise_helpers},
    {one_config<256>, specialise_helpers},
    {one_config<256, 4>, specialise_helpers},
    {one_config<256>, specialise_helpers},
    {row_configs, specialise_rows},
    {row_configs, specialise_rows},
    {row_configs, specialise_rows},
    {one_config<abi::kScoreRowThreads, 3>, specialise_helpers},
    {product_configs, specialise_product},
    {product_configs, specialise_product},
    {product_configs, specialise_product},
    {product_configs, specialise_product},
};

}  // namespace

Names names_of(Family /*type*/) {
  static constexpr std::string_view kNames[kFamilyCount] = {
      "batch",      "selection", "matrix",         "objective",       "advantages",
      "scratch",    "shards",    "row_statistics", "row_one_pass",    "row_backward",
      "score_rows", "scores",    "slab_gradient",  "hidden_gradient", "weight_gradient"};
  return kNames;
}

std::vector<Config> configs_of(Family family, const Problem& problem, const Target& target) {
  return kFamilies[static_cast<size_t>(family)].configs(family, problem, target);
}

absl::Status check_config(Family family, const Problem& problem, const Target& target,
                          const Config& config) {
  std::string choices;
  for (const Config& legal : configs_of(family, problem, target)) {
    if (legal == config) return absl::OkStatus();
    choices += concat("\n  ", legal.text());
  }
  return invalid(name_of(family), " has no config ", config.text(), " for ", problem.text(),
                 "; it has:", choices);
}

Specialisation specialise(Family family, const Problem& problem, const Target& target,
                          const Config& config) {
  return kFamilies[static_cast<size_t>(family)].specialise(family, problem, target, config);
}

std::vector<Family> families_for(const Problem& problem, const Target& target, Route route) {
  if (problem.op == Op::kGroupAdvantages) return {Family::kAdvantages};
  if (problem.op == Op::kScaleGradient) return {Family::kMatrix};
  std::vector<Family> families{Family::kBatch};
  const auto add = [&](Family family, bool needed) {
    if (needed) families.push_back(family);
  };
  const bool wgmma = uses_wgmma(route);
  const bool one_pass = !wgmma && !is_lean(route) && problem.is_one_pass();
  add(Family::kSelection,
      (problem.is_linear() && problem.has_gradient()) || problem.objective.entropy_quantile);
  add(Family::kMatrix, problem.is_linear() || (problem.sharded && problem.has_gradient()));
  add(Family::kShards, problem.sharded);
  add(Family::kObjective, problem.is_loss() && !one_pass);
  add(Family::kRowOnePass, one_pass);
  add(Family::kRowStatistics, !wgmma && !one_pass);
  add(Family::kRowBackward, !wgmma && !one_pass && problem.has_gradient());
  add(Family::kScoreRows, wgmma);
  add(Family::kScores, wgmma);
  add(Family::kSlabGradient, route == Route::kLean && problem.has_gradient());
  add(Family::kHiddenGradient, !uses_library(target, route) && wgmma && problem.grad_input);
  add(Family::kWeightGradient, !uses_library(target, route) && wgmma && problem.grad_weight);
  return families;
}

const char* wgmma_obstacle(const Problem& problem, const Target& target) {
  if (!target.has_fused_route())
    return "the device is not a Hopper GPU, or a Blackwell one with tensor memory";
  if (problem.dtype != DType::kBFloat16) return "the inputs are not bf16";
  if (!problem.aligned) return "the weight's rows do not start and end on multiples of 16 bytes";
  return nullptr;
}

}  // namespace grpojit::kernels
