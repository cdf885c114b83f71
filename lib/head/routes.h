// A `Route` is a public name for several choices at once. The library asks about each alone: whose
// GEMMs run, and whether the scores are kept. How rows are cut is the planner's `Schedule`.
#pragma once

#include "grpojit/plan.h"
#include "lib/gemm/limb_product.h"
#include "lib/head/problem.h"

namespace grpojit::head {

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

// An fp16 logit gradient leaves out each row's scale, which the products apply in fp32.
inline bool normalises_rows(const Problem& problem, const Target& target) {
  return problem.is_linear() && operand_dtype(problem, target) == DType::kFloat16;
}

// Whether the GEMMs of this head can gain from bf16 limbs, given enough rows.
inline bool may_multiply_by_limbs(const Problem& problem, const Target& target) {
  return target.has_fast_bf16 && problem.dtype == DType::kFloat32 &&
         std::min(problem.hidden, problem.vocab) >= gemm::kThinnestSide;
}

// Whether nothing else has to run between a chunk's objective and the selection of its rows.
inline bool merges_chunk_objective(const Problem& problem, Route route) {
  return route == Route::kFused && problem.is_loss() && problem.has_gradient() &&
         !problem.sharded && !problem.has_entries() && !problem.objective.entropy_quantile;
}

inline bool wants_staircase(const Problem& problem) {
  return problem.has_tolerance && (problem.grad_input || problem.grad_weight);
}

}  // namespace grpojit::head
