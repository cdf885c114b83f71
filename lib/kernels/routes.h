// A `Route` is a public name for several choices at once. The library asks about each alone: whose
// GEMMs run, and whether the scores are kept. How rows are cut is the planner's `Schedule`.
#pragma once

#include "grpojit/plan.h"
#include "lib/jit/target.h"
#include "lib/schema/problem.h"

namespace grpojit::kernels {

// Whether the logits come from our own tensor-core GEMM.
inline bool uses_wgmma(Route route) { return route == Route::kFused || route == Route::kLean; }

// Whether any GEMM is cuBLASLt's or the BLAS's.
inline bool uses_library(const Target& target, Route route) {
  return route != Route::kDirect && route != Route::kSparse &&
         !(uses_wgmma(route) && target.has_fused_gradients);
}

// Whether the backward computes the logits again, in place of keeping the scores.
inline bool is_lean(Route route) { return route == Route::kLean || route == Route::kPortableLean; }

// Why the wgmma routes cannot take this problem, or null if they can.
inline const char* wgmma_obstacle(const Problem& problem, const Target& target) {
  if (!target.has_fused_route())
    return "the device is not a Hopper GPU, or a Blackwell one with tensor memory";
  if (problem.dtype != DType::kBFloat16) return "the inputs are not bf16";
  if (!problem.aligned) return "the weight's rows do not start and end on multiples of 16 bytes";
  return nullptr;
}

// The route that does a call's GEMMs. The sparse one borrows a lean route for the rows that are
// over the whole vocabulary, since only the device knows how many there are.
inline Route dense_route(const Problem& problem, const Target& target, Route route) {
  if (route != Route::kSparse) return route;
  const bool fuses = wgmma_obstacle(problem, target) == nullptr && target.has_fused_gradients;
  return fuses ? Route::kLean : Route::kPortableLean;
}

// The dtype of a linear operation's logit gradient and gathered rows. The CPU's BLAS has only fp32.
inline DType operand_dtype(const Problem& problem, const Target& target) {
  return target.is_gpu ? problem.dtype : DType::kFloat32;
}

}  // namespace grpojit::kernels
