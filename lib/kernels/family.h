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
  kRowStatistics,
  kRowOnePass,
  kRowBackward,
  kScoreRows,
  kScores,
  kSlabGradient,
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

// The families that a call may launch.
std::vector<Family> families_for(const Problem& problem, const Target& target, Route route);

inline bool uses_wgmma(Route route) { return route == Route::kFused || route == Route::kLean; }
inline bool is_lean(Route route) { return route == Route::kLean || route == Route::kPortableLean; }

inline bool uses_library(const Target& target, Route route) {
  return route != Route::kDirect && !(uses_wgmma(route) && target.has_fused_gradients);
}

// Why the wgmma routes cannot take this problem, or null if they can.
const char* wgmma_obstacle(const Problem& problem, const Target& target);

// The dtype of a linear operation's logit gradient and gathered rows. The CPU's BLAS has only fp32.
inline DType operand_dtype(const Problem& problem, const Target& target) {
  return target.is_gpu ? problem.dtype : DType::kFloat32;
}

}  // namespace grpojit::kernels
