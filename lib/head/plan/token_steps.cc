#include "lib/head/plan/token_steps.h"

#include "lib/head/plan/lean_steps.h"
#include "lib/head/run/batch_steps.h"
#include "lib/head/run/extras.h"
#include "lib/head/run/library_products.h"
#include "lib/head/run/shard_gradients.h"
#include "lib/head/run/wgmma_products.h"
#include "lib/head/sparse/entries.h"
#include "lib/head/tolerance/staircase.h"

namespace grpojit::head {
namespace {

using enum op::Access;

void list_logit_rows(StepList& list) {
  const Problem& problem = list.problem;
  if (problem.is_one_pass()) return list.add(GRPOJIT_ACTION(logits_to_gradient));
  list.add(GRPOJIT_ACTION(sum_logits));
  list.add(GRPOJIT_ACTION(apply_objective));
  if (!problem.has_gradient()) return;
  if (problem.has_entries()) list.add(GRPOJIT_ACTION(differentiate_entries));
  list.add(GRPOJIT_ACTION(differentiate_logits));
}

// The first GEMM of the current rows, and their statistics.
void list_first_product(StepList& list, const ChunkLayout& layout, op::Use scores,
                        int best_others) {
  const int inputs = list.define("a chunk's hidden states", layout.inputs);
  if (!uses_wgmma(list.route))
    return list.add(GRPOJIT_ACTION(library::forward), {{kInputs, kWrite, inputs}, scores});
  list.add(scores.access == kBuild ? GRPOJIT_ACTION(wgmma::forward_keeping)
                                   : GRPOJIT_ACTION(wgmma::forward),
           {{kInputs, kWrite, inputs},
            scores,
            {kBestOthers, scores.access, best_others, list.shape.tokens},
            {kAnchors, kWrite, list.define("the anchors", layout.anchors)},
            {kBlockSums, kWrite, list.define("the blocks' sums", layout.block_sums)},
            {kBlockExtras, kWrite, list.define("the blocks' extra sums", layout.block_extras)}});
}

// Takes a chunk to its logit gradient, and narrows the rows to those that have one.
void list_active_rows(StepList& list, const Schedule& schedule, const ChunkLayout& layout,
                      Scores kept) {
  const Problem& problem = list.problem;
  const bool portable = !uses_wgmma(list.route);
  if (list.route == Route::kPortable && problem.is_one_pass()) {
    list.add(GRPOJIT_ACTION(library::forward_to_gradient),
             {{kInputs, kWrite, list.define("a chunk's hidden states", layout.inputs)},
              {kScores, kWrite, kept.scores}});
    return list.add(GRPOJIT_ACTION(select_rows));
  }
  if (list.held != Saved::kScores) {
    if (schedule.sparse_entries > 0) list.add(GRPOJIT_ACTION(list_dense_rows));
    list_first_product(list, layout, {kScores, kWrite, kept.scores}, kept.best_others);
    if (merges_chunk_objective(problem, list.route))
      return list.add(GRPOJIT_ACTION(apply_objective_and_select));
    list.add(GRPOJIT_ACTION(apply_objective));
  }
  if (problem.has_entries()) list.add(GRPOJIT_ACTION(differentiate_entries));
  if (portable) list.add(GRPOJIT_ACTION(library::differentiate), {{kScores, kUpdate, kept.scores}});
  list.add(GRPOJIT_ACTION(select_rows));
}

void list_linear(StepList& list) {
  const Problem& problem = list.problem;
  const Layout& layout = list.layout;
  if (problem.bias) list.add(GRPOJIT_ACTION(widen_bias));
  if (!problem.has_gradient()) {
    const op::Region& saved = is_lean(list.route) ? layout.kept : layout.chunk.scores;
    if (!problem.saves_scores() || saved.pitch == 0) return list_forward(list, {});
    return list_forward(
        list, {list.define_saved(kKeptValue, saved, false),
               list.define_saved("the best other scores", layout.chunk.best_others, false)});
  }
  if (is_lean(list.route)) {
    list_lean_steps(list);
  } else {
    list_chunks(list, problem, list.schedule, layout.chunk);
  }
  // The sparse rows' step clears them on its way.
  const bool has_sparse_rows = list.schedule.sparse_entries > 0;
  if (problem.grad_input && !list.clears_inactive_rows && !has_sparse_rows)
    list.add(GRPOJIT_ACTION(clear_inactive_rows));
  if (problem.grad_bias) list.add(GRPOJIT_ACTION(write_bias_gradient));
  if (has_sparse_rows) list.add(GRPOJIT_ACTION(add_sparse_gradients));
}

}  // namespace

void list_forward(StepList& list, Scores kept) {
  const ChunkLayout& layout = list.layout.chunk;
  op::Use scores{kScores, kBuild, kept.scores, list.shape.tokens};
  if (kept.scores == op::kNoValue)
    scores = {kScores, kWrite, list.define(kChunkValue, layout.scores)};
  list.repeat_over_rows(GRPOJIT_ACTION(for_each_forward_chunk), list.schedule.chunk_rows,
                        [&] { list_first_product(list, layout, scores, kept.best_others); });
  list.add(GRPOJIT_ACTION(apply_objective));
}

void list_chunks(StepList& list, const Problem& problem, const Schedule& schedule,
                 const ChunkLayout& layout) {
  const bool is_filled = list.held == Saved::kScores;
  const Scores kept{list.define_saved(kChunkValue, layout.scores, is_filled),
                    list.define_saved("the best other scores", layout.best_others, is_filled)};
  const auto body = [&] {
    list_active_rows(list, schedule, layout, kept);
    const int scaled_inputs =
        problem.grad_weight ? list.define("the scaled hidden states", layout.inputs) : op::kNoValue;
    const int split_sums = list.define("the split-K sums", layout.split_sums);
    const int arrivals = list.define("the split-K counters", layout.split_arrivals);
    const op::Use hidden_sums{kHiddenSums, kWrite,
                              list.define("the hidden gradient's sums", layout.hidden_sums)};
    const int weight_sums = list.define("the weight gradient's sums", layout.weight_sums);
    const op::Use scores{kScores, kUpdate, kept.scores};
    if (uses_wgmma(list.route)) {
      list.add(GRPOJIT_ACTION(wgmma::pack_gradient), {scores,
                                                      {kBestOthers, kRead, kept.best_others},
                                                      {kScaledInputs, kWrite, scaled_inputs},
                                                      {kSplitArrivals, kWrite, arrivals}});
      list.clears_inactive_rows = true;
    } else {
      list.add(GRPOJIT_ACTION(library::pack_gradient),
               {scores, {kScaledInputs, kWrite, scaled_inputs}});
    }
    if (problem.has_entries()) list.add(GRPOJIT_ACTION(patch_entries), {scores});
    if (schedule.staircase) {
      // It lasts, since the exact GEMMs read there whether they are still needed.
      const int stairs = list.define("the sorted operands", layout.stairs, op::kThroughout);
      list.add(GRPOJIT_ACTION(multiply_staircase), {{kScores, kRead, kept.scores},
                                                    {kScaledInputs, kUpdate, scaled_inputs},
                                                    {kStairs, kWrite, stairs},
                                                    {kSplitSums, kWrite, split_sums},
                                                    {kSplitArrivals, kUpdate, arrivals},
                                                    hidden_sums,
                                                    {kWeightSums, kBuild, weight_sums}});
    }
    if (problem.grad_input)
      list_hidden_product(list, kept.scores, hidden_sums, split_sums, arrivals);
    if (problem.grad_weight)
      list_weight_product(list, kept.scores, scaled_inputs, weight_sums, op::kNoValue);
    if (problem.grad_bias)
      list.add(GRPOJIT_ACTION(sum_bias_gradient), {{kScores, kRead, kept.scores}});
  };
  const int starts = list.define("the chunks' starts", layout.chunk_starts);
  if (starts == op::kNoValue)
    return list.repeat_over_rows(GRPOJIT_ACTION(for_each_chunk), schedule.chunk_rows, body);
  list.repeat_over_rows(GRPOJIT_ACTION(for_each_chunk_of_sequences), schedule.chunk_rows, body,
                        {{kChunkStarts, kWrite, starts}},
                        chunk_count(problem, list.shape, schedule));
}

void list_hidden_product(StepList& list, int scores, op::Use sums, int split_sums,
                         int split_arrivals) {
  if (uses_library(list.device.target, list.route))
    return list.add(GRPOJIT_ACTION(library::hidden_product), {{kScores, kRead, scores}, sums});
  list.add(GRPOJIT_ACTION(wgmma::hidden_product), {{kScores, kRead, scores},
                                                   sums,
                                                   {kSplitSums, kWrite, split_sums},
                                                   {kSplitArrivals, kUpdate, split_arrivals}});
}

void list_weight_product(StepList& list, int scores, int scaled_inputs, int sums, int gradient) {
  list.add(uses_library(list.device.target, list.route) ? GRPOJIT_ACTION(library::weight_product)
                                                        : GRPOJIT_ACTION(wgmma::weight_product),
           {{kScores, kRead, scores},
            {kScaledInputs, kRead, scaled_inputs},
            {kWeightSums, kBuild, sums},
            {kWeightGradient, kWrite, gradient}});
}

void list_token_steps(StepList& list) {
  const Problem& problem = list.problem;
  if (list.held == Saved::kNothing) list.add(GRPOJIT_ACTION(prepare_batch));
  if (problem.is_backward() || problem.saves_hidden_gradient)
    list.add(GRPOJIT_ACTION(load_upstream));
  if (problem.has_entries()) list.add(GRPOJIT_ACTION(list_entries));
  if (problem.is_backward() && problem.saves_hidden_gradient) {
    list.add(GRPOJIT_ACTION(scale_saved_gradient));
  } else if (list.choices.request.facts.is_all_padding) {
    list.add(GRPOJIT_ACTION(apply_objective));
  } else if (problem.is_linear()) {
    list_linear(list);
  } else {
    list_logit_rows(list);
  }
  if (problem.sharded) list.add(GRPOJIT_ACTION(finish_shard_gradients));
  if (problem.scored && !problem.is_backward()) list.add(GRPOJIT_ACTION(publish_score_logprobs));
  if (problem.extras.any()) list.add(GRPOJIT_ACTION(publish_extras));
  if (problem.is_loss()) list.add(GRPOJIT_ACTION(publish_loss));
  if (problem.is_backward()) list.add(GRPOJIT_ACTION(spoil_gradients));
  if (problem.is_linear()) list.add(GRPOJIT_ACTION(publish_work));
}

}  // namespace grpojit::head
