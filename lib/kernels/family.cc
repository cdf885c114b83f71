#include "lib/kernels/family.h"

#include "lib/kernels/objective_source.h"
#include "lib/kernels/product_families.h"
#include "lib/kernels/row_families.h"
#include "lib/kernels/sampler_families.h"
#include "lib/kernels/staircase_families.h"

namespace grpojit::kernels {
namespace {

// The small kernels around the heavy ones have nothing worth tuning.
template <int kThreads, int kBlocks = 1>
std::vector<Config> one_config(Family /*family*/, const Problem& /*problem*/,
                               const Target& target) {
  return {target.is_gpu ? Config{.threads = kThreads, .blocks = kBlocks} : Config{}};
}

void define_objective(SourceBuilder& source, const Problem& problem) {
  add_objective(source, "Objective", problem.objective);
}

void define_softcap(SourceBuilder& source, const Problem& problem) {
  source.flag("kSoftcap", problem.softcap);
}

void define_model(SourceBuilder& source, const Problem& problem) {
  source.dtype("Model", problem.dtype);
}

struct FamilyInfo {
  Family id;
  std::string_view name;
  decltype(configs_of)* configs;
  // A small family is its headers, after the constants that `define` adds.
  std::array<const char*, 6> headers;
  void (*define)(SourceBuilder&, const Problem&);
  // A heavy one builds its source itself.
  decltype(kernels::specialise)* specialise;
};

constexpr FamilyInfo kFamilies[kFamilyCount] = {
    {.id = Family::kBatch,
     .name = "batch",
     .configs = one_config<1024>,
     .headers = {"common/prepare.h", "common/live_sequences.h", "common/upstream.h",
                 "common/publish.h", "common/work_shares.h", "common/entries/dense_rows.h"}},
    {.id = Family::kSelection,
     .name = "selection",
     .configs = one_config<1024>,
     .headers = {"common/entropy_threshold.h", "common/select.h", "common/cut_chunks.h"}},
    {.id = Family::kMatrix,
     .name = "matrix",
     .configs = one_config<256, 4>,
     .headers = {"common/matrix.h"}},
    {.id = Family::kObjective,
     .name = "objective",
     .configs = one_config<1024>,
     .headers = {"common/objective_kernel.h"},
     .define = define_objective},
    {.id = Family::kAdvantages,
     .name = "advantages",
     .configs = one_config<256>,
     .headers = {"common/advantages.h"}},
    {.id = Family::kScratch,
     .name = "scratch",
     .configs = one_config<256, 4>,
     .headers = {"common/scratch.h"}},
    {.id = Family::kShards,
     .name = "shards",
     .configs = one_config<256>,
     .headers = {"common/shards.h"}},
    {.id = Family::kEntries,
     .name = "entries",
     .configs = one_config<abi::kEntryThreads, 8>,
     .headers = {"common/entries/logprobs.h", "common/entries/gradients.h"}},
    {.id = Family::kSparseProducts,
     .name = "sparse_products",
     .configs = one_config<abi::kEntryThreads, 6>,
     .headers = {"common/entries/sparse_products.h"},
     .define = define_model},
    {.id = Family::kExtras,
     .name = "extras",
     .configs = one_config<256, 4>,
     .headers = {"common/extras.h"}},
    {.id = Family::kTerms,
     .name = "terms",
     .configs = one_config<256, 5>,
     .headers = {"common/terms.h"}},
    {.id = Family::kStairOrder,
     .name = "stair_order",
     .configs = staircase_configs,
     .specialise = specialise_staircase},
    {.id = Family::kStairCopies,
     .name = "stair_copies",
     .configs = staircase_configs,
     .specialise = specialise_staircase},
    {.id = Family::kStairCuts,
     .name = "stair_cuts",
     .configs = staircase_configs,
     .specialise = specialise_staircase},
    {.id = Family::kSampler,
     .name = "sampler",
     .configs = one_config<abi::kSamplerThreads, 2>,
     .specialise = specialise_sampler},
    {.id = Family::kSamplerMasses,
     .name = "sampler_masses",
     .configs = one_config<abi::kSamplerThreads, 3>,
     .specialise = specialise_sampler},
    {.id = Family::kSamplerSweeps,
     .name = "sampler_sweeps",
     .configs = one_config<abi::kSamplerThreads, 3>,
     .specialise = specialise_sampler},
    {.id = Family::kSampledSupports,
     .name = "sampled_supports",
     .configs = one_config<abi::kEntryThreads, 6>,
     .headers = {"common/sampler/supports.h"},
     .define = define_model},
    {.id = Family::kRowStatistics,
     .name = "row_statistics",
     .configs = row_configs,
     .specialise = specialise_rows},
    {.id = Family::kRowOnePass,
     .name = "row_one_pass",
     .configs = row_configs,
     .specialise = specialise_rows},
    {.id = Family::kRowBackward,
     .name = "row_backward",
     .configs = row_configs,
     .specialise = specialise_rows},
    {.id = Family::kScoreRows,
     .name = "score_rows",
     .configs = one_config<abi::kScoreRowThreads, 3>,
     .headers = {"cuda/pack_rows.h"},
     .define = define_softcap},
    {.id = Family::kChunkObjective,
     .name = "chunk_objective",
     .configs = one_config<1024>,
     .headers = {"cuda/chunk_objective.h"},
     .define = define_objective},
    {.id = Family::kScores,
     .name = "scores",
     .configs = product_configs,
     .specialise = specialise_product},
    {.id = Family::kSamplerLogits,
     .name = "sampler_logits",
     .configs = sampler_product_configs,
     .specialise = specialise_product},
    {.id = Family::kSamplerScores,
     .name = "sampler_scores",
     .configs = one_config<abi::kScoreBlockColumns, 2>,
     .headers = {"cuda/sampler_scores.h"},
     .define = define_softcap},
    {.id = Family::kSlabGradient,
     .name = "slab_gradient",
     .configs = product_configs,
     .specialise = specialise_product},
    {.id = Family::kHiddenStairs,
     .name = "hidden_stairs",
     .configs = stair_product_configs,
     .specialise = specialise_product},
    {.id = Family::kWeightStairs,
     .name = "weight_stairs",
     .configs = stair_product_configs,
     .specialise = specialise_product},
    {.id = Family::kHiddenGradient,
     .name = "hidden_gradient",
     .configs = product_configs,
     .specialise = specialise_product},
    {.id = Family::kWeightGradient,
     .name = "weight_gradient",
     .configs = product_configs,
     .specialise = specialise_product},
};
static_assert(is_indexed_by_id(kFamilies));

}  // namespace

Names names_of(Family /*type*/) { return kNamesIn<kFamilies>; }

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
  const FamilyInfo& info = kFamilies[static_cast<size_t>(family)];
  if (info.specialise != nullptr) return info.specialise(family, problem, target, config);
  SourceBuilder source(family, config.threads, config.blocks);
  if (info.define != nullptr) info.define(source, problem);
  for (const char* header : info.headers) {
    if (header != nullptr) source.include(header);
  }
  return std::move(source).finish();
}

}  // namespace grpojit::kernels
