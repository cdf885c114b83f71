// A family is one module of kernels and the ways to build it. Its functions are pure, so the
// runtime, the tools and the tests all walk this one list, with or without a device.
#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "grpojit/plan.h"
#include "lib/jit/kernel_cache.h"
#include "lib/jit/target.h"
#include "lib/kernels/config.h"
#include "lib/kernels/routes.h"
#include "lib/schema/problem.h"

namespace grpojit::kernels {

enum class Family : int32_t {
  kBatch,
  kSelection,
  kMatrix,
  kObjective,
  kAdvantages,
  kScratch,
  kShards,
  kEntries,
  kSparseProducts,
  kExtras,
  kTerms,
  kStairOrder,
  kStairCopies,
  kStairCuts,
  kSampler,
  kSamplerMasses,
  kSamplerSweeps,
  kSampledSupports,
  kRowStatistics,
  kRowOnePass,
  kRowBackward,
  // The rest serve the tensor-core routes.
  kScoreRows,
  kChunkObjective,
  kScores,
  kSamplerLogits,
  kSamplerScores,
  kSlabGradient,
  kHiddenStairs,
  kWeightStairs,
  kHiddenGradient,
  kWeightGradient,
};

inline constexpr size_t kFamilyCount = static_cast<size_t>(Family::kWeightGradient) + 1;

Names names_of(Family /*type*/);

struct Specialisation {
  jit::ModuleSource source;
  int threads = 0;
};

// The legal configs, best guess first.
std::vector<Config> configs_of(Family family, const Problem& problem, const Target& target);

// Fails, listing the choices, unless `config` is one of them.
absl::Status check_config(Family family, const Problem& problem, const Target& target,
                          const Config& config);

// The source holds only the fields of `problem` that the family uses.
Specialisation specialise(Family family, const Problem& problem, const Target& target,
                          const Config& config);

}  // namespace grpojit::kernels
