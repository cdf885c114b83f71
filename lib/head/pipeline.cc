#include "lib/head/pipeline.h"

#include "lib/head/entries.h"
#include "lib/head/extras.h"
#include "lib/head/mixed_products.h"
#include "lib/head/saved_state.h"
#include "lib/head/shard_gradients.h"
#include "lib/head/staircase_room.h"
#include "lib/head/term_product.h"

namespace grpojit::head {
namespace {

void run_logit_rows(Steps& steps) {
  abi::RowArgs args = steps.row_args(steps.call.input(), steps.grad_input);
  const int tokens = steps.call.shape.tokens;
  if (steps.problem.is_one_pass()) return steps.launch_rows(kernels::kRowOnePass, args, tokens);
  if (!steps.problem.needs_dense_statistics()) args.wanted = steps.buffers.entries.is_whole;
  steps.launch_rows(kernels::kRowStatistics, args, tokens);
  sum_extras(steps, {}, args.logits);
  steps.apply_objective(steps.live_rows());
  if (!steps.problem.has_gradient()) return;
  differentiate_entries(steps, steps.live_rows());
  steps.launch_rows(kernels::kRowBackward, args, tokens);
  patch_entries(steps, {}, args.gradient, {.columns = steps.problem.vocab});
}

void run_linear(Steps& steps, Saved saved) {
  if (!kernels::uses_library(steps.device.info().target, steps.dense_route)) {
    WgmmaProducts products(steps);
    run_products(steps, products, saved);
  } else if (steps.dense_route == Route::kFused) {
    MixedProducts products(steps);
    run_products(steps, products, saved);
  } else {
    LibraryProducts products(steps);
    run_products(steps, products, saved);
  }
  gather_gradients(steps);
}

void scale_saved_gradient(Steps& steps) {
  steps.load_upstream();
  steps.launch(kernels::kScaleByUpstream, steps.call.shape.tokens,
               steps.matrix_args({}, steps.buffers.saved_hidden_gradient, steps.grad_input,
                                 steps.problem.hidden));
  steps.has_work_tally = true;  // The forward's.
  steps.publish_loss();
  steps.publish_work();
}

Saved held_after(const Steps& steps) {
  if (steps.problem.is_backward()) return Saved::kStatistics;
  if (!steps.ok()) return Saved::kNothing;
  if (steps.problem.saves_hidden_gradient) return Saved::kHiddenGradient;
  return steps.buffers.kept_columns > 0 ? Saved::kScores : Saved::kStatistics;
}

}  // namespace

std::vector<kernels::Family> token_families(const Problem& problem, const Target& target,
                                            Route route) {
  using kernels::Family;
  if (problem.saves_hidden_gradient && problem.is_backward())
    return {Family::kBatch, Family::kMatrix};
  std::vector<Family> families{Family::kBatch};
  const auto add = [&](Family family, bool needed) {
    if (needed) families.push_back(family);
  };
  const Route dense = kernels::dense_route(problem, target, route);
  const bool wgmma = kernels::uses_wgmma(dense);
  const bool dense_gradient = problem.has_gradient();
  const bool fused_gradients = dense_gradient && wgmma && !kernels::uses_library(target, dense);
  const bool one_pass = !wgmma && !kernels::is_lean(dense) && problem.is_one_pass();
  const bool merged = merges_chunk_objective(problem, route);
  const bool selects = problem.is_linear() && dense_gradient && !merged;
  const bool cuts_chunks = merged && problem.objective.needs_sequence;
  add(Family::kSelection, selects || cuts_chunks || problem.objective.entropy_quantile);
  add(Family::kMatrix, dense != Route::kDirect || (problem.sharded && problem.has_gradient()));
  add(Family::kShards, problem.sharded);
  add(Family::kEntries, problem.has_entries());
  add(Family::kSparseProducts, problem.has_entries() && problem.is_linear());
  add(Family::kExtras, problem.extras.any());
  add(Family::kTerms, dense != Route::kDirect && may_multiply_by_terms(problem, target));
  add(Family::kObjective, problem.is_loss() && !one_pass && !merged);
  add(Family::kChunkObjective, merged);
  add(Family::kRowOnePass, one_pass);
  add(Family::kRowStatistics, !wgmma && !one_pass);
  add(Family::kRowBackward, !wgmma && !one_pass && dense_gradient);
  add(Family::kScoreRows, wgmma);
  add(Family::kScores, wgmma);
  add(Family::kSlabGradient, dense == Route::kLean && dense_gradient);
  add(Family::kHiddenGradient, fused_gradients && problem.grad_input);
  add(Family::kWeightGradient, fused_gradients && problem.grad_weight);
  const bool stairs = wants_staircase(problem) && dense_gradient && !kernels::is_lean(dense);
  for (const Family family : {Family::kStairOrder, Family::kStairCopies, Family::kStairCuts})
    add(family, stairs);
  add(Family::kHiddenStairs, stairs && fused_gradients && problem.grad_input);
  add(Family::kWeightStairs, stairs && fused_gradients && problem.grad_weight);
  return families;
}

void run_tokens(Steps& steps) {
  const Call& call = steps.call;
  const Problem& problem = steps.problem;
  Saved saved = Saved::kNothing;
  if (problem.saved && problem.is_backward()) {
    const absl::StatusOr<Saved> found = read_saved(steps);
    if (!found.ok()) return steps.keep(found.status());
    saved = *found;
  }
  if (saved == Saved::kHiddenGradient) return scale_saved_gradient(steps);
  if (problem.sums_grad_hidden) steps.grad_input = by_token(call, steps.buffers.hidden_term);
  if (problem.saves_hidden_gradient)
    steps.grad_input = by_token(call, steps.buffers.saved_hidden_gradient);

  if (saved == Saved::kNothing) steps.prepare_batch();
  if (problem.is_backward()) steps.load_upstream();
  if (problem.saves_hidden_gradient) steps.load_upstream(/*otherwise=*/1);
  list_entries(steps);
  steps.has_shares = saved != Saved::kNothing;
  if (call.shard.columns == 0) {
    steps.apply_objective(steps.live_rows());
  } else if (problem.is_linear()) {
    run_linear(steps, saved);
  } else {
    run_logit_rows(steps);
  }
  if (problem.sharded) finish_shard_gradients(steps);
  publish_score_logprobs(steps);
  publish_extras(steps);
  steps.publish_loss();
  steps.publish_work();

  if (problem.saved)
    write_saved(call, steps.schedule.route, steps.buffers.kept_columns, held_after(steps));
}

}  // namespace grpojit::head
