#include "lib/head/sparse/entries.h"

#include <algorithm>

namespace grpojit::head {
namespace {

// Whether the logits of a dense row's entries are read from the fp32 logits of a portable route.
// From hidden states they are otherwise dot products.
bool reads_dense_rows(const Steps& steps) {
  return steps.problem.support && steps.problem.is_linear() && !uses_wgmma(steps.route);
}

abi::EntryArgs entry_args(const Steps& steps, const abi::RowList& rows = {}) {
  const Call& call = steps.call;
  const Problem& problem = steps.problem;
  const Tables& tables = steps.tables;
  return {.batch = tables.batch,
          .dense_statistics = tables.dense_statistics,
          .rows = rows,
          .entries = tables.entries,
          .by_column = tables.entries_by_column,
          .support = call.support,
          .scored = call.scored,
          .score_logprobs = call.score_logprobs,
          .grad_score_logprobs = call.grad_score_logprobs,
          .outputs = call.outputs(),
          .status = call.status(),
          .transform = call.transform,
          .input = call.input(),
          .weight = call[tensor::kWeight],
          .bias = call[tensor::kBias],
          .grad_hidden = steps.grad_input,
          .grad_weight = call[tensor::kGradWeight],
          .grad_bias = call[tensor::kGradBias],
          .vocab = call.shard.whole_vocab,
          .first_id = call.shard.first_id,
          .columns = call.shard.columns,
          .hidden = problem.hidden,
          .sparse_entries = steps.schedule.sparse_entries,
          .has_support = problem.support,
          .reads_dense_rows = reads_dense_rows(steps),
          .vocabulary_entropy = problem.vocabulary_entropy,
          .softcap = problem.softcap,
          .scaled_anchors = uses_wgmma(steps.route)};
}

// The contiguous buffer of a shard's score log-probs, addressed like the score ids.
abi::ListField score_sums_of(const Steps& steps) {
  const Call& call = steps.call;
  abi::ListField sums{.rows = {.data = reinterpret_cast<char*>(steps.tables.score_sums)},
                      .stride = sizeof(float)};
  if (call.scored.offsets.data == nullptr) {
    sums.rows.position_stride = call.scored.width * sums.stride;
    sums.rows = by_token(call, sums.rows);
  }
  return sums;
}

}  // namespace

void list_entries(Steps& steps) {
  const Problem& problem = steps.problem;
  const abi::EntryArgs args = entry_args(steps);
  const int64_t tokens = steps.call.shape.tokens;
  if (args.support.offsets.data != nullptr || args.scored.offsets.data != nullptr)
    steps.launch(kernels::kCheckListOffsets, 1, args);
  if (args.by_column.counts != nullptr && args.sparse_entries > 0 && steps.ok()) {
    steps.keep(steps.device.fill(args.by_column.counts, 0, (args.columns + size_t{1}) * sizeof(int),
                                 steps.stream));
  }
  steps.launch(kernels::kListEntries, tokens, args);
  if (!problem.is_linear()) {
    steps.launch(kernels::kReadEntryLogits, tokens, args);
  } else if (!args.reads_dense_rows || args.sparse_entries > 0) {
    steps.launch(kernels::kDotEntryLogits, tokens * abi::kBlocksPerDotRow, args);
  }
}

void read_entry_logits(Steps& steps) {
  if (!reads_dense_rows(steps)) return;
  abi::EntryArgs args = entry_args(steps, steps.rows);
  args.input = steps.field(kScores);
  steps.launch(kernels::kReadEntryLogits, steps.rows.limit, args);
}

abi::RowList dense_rows_of(Steps& steps, const abi::RowList& rows) {
  if (steps.schedule.sparse_entries == 0 || steps.problem.needs_dense_statistics()) return rows;
  const Tables& tables = steps.tables;
  int* bounds = tables.batch.summary->dense_bounds;
  steps.launch(kernels::kListDenseRows, 1,
               {.rows = rows,
                .ranges = tables.entries.ranges,
                .tokens = tables.dense_rows,
                .bounds = bounds});
  return steps.narrow(
      {.tokens = tables.dense_rows, .bounds = bounds, .total = bounds + 1, .limit = rows.limit});
}

void list_dense_rows(Steps& steps) { steps.rows = dense_rows_of(steps, steps.rows); }

void normalise_over_supports(Steps& steps) {
  const abi::RowList& rows = steps.chunk;
  const abi::EntryArgs args = entry_args(steps, rows);
  steps.launch(kernels::kSumSupports, rows.limit, args);
  if (steps.problem.sharded) steps.merge_shards(steps.tables.batch, {}, /*scaled_anchors=*/false);
  steps.launch_threads(kernels::kPublishSupports, rows.limit, args);
}

void publish_score_logprobs(Steps& steps) {
  const Shape& shape = steps.call.shape;
  abi::EntryArgs args = entry_args(steps);
  // A flat tensor may have ids and no tokens.
  const int blocks = std::max(shape.tokens, 1);
  args.score_sums = steps.problem.sharded ? score_sums_of(steps) : args.score_logprobs;
  steps.launch(kernels::kScoreEntries, blocks, args);
  if (!steps.problem.sharded) return;
  steps.all_reduce(steps.tables.score_sums, shape.score_ids);
  steps.launch(kernels::kSpreadScores, blocks, args);
}

void differentiate_entries(Steps& steps) {
  steps.launch(kernels::kDifferentiateEntries, steps.chunk.limit, entry_args(steps, steps.chunk));
}

void patch_entries(Steps& steps) {
  abi::EntryArgs args = entry_args(steps, steps.rows);
  args.input = steps.logit_gradient();
  args.row_scales = steps.row_scales();
  args.first_column = steps.slab.first;
  args.columns = steps.slab.columns;
  steps.launch(kernels::kPatchEntries, steps.rows.limit, args);
}

void patch_callers_gradient(Steps& steps) {
  abi::EntryArgs args = entry_args(steps);
  args.input = steps.grad_input;
  steps.launch(kernels::kPatchEntries, steps.call.shape.tokens, args);
}

void add_sparse_gradients(Steps& steps) {
  const Problem& problem = steps.problem;
  const abi::EntryArgs args = entry_args(steps);
  const int64_t tokens = steps.call.shape.tokens;
  const int64_t blocks_a_row = abi::ceil_div(problem.hidden, abi::kSparseBlockColumns);
  if (problem.grad_input) steps.launch(kernels::kSparseHiddenGradient, tokens * blocks_a_row, args);
  if (!problem.grad_weight && !problem.grad_bias) return;
  steps.launch_threads(kernels::kReserveColumns, problem.vocab, args);
  steps.launch(kernels::kPlaceByColumn, tokens, args);
  steps.launch(kernels::kSortColumns, problem.vocab, args);
  if (problem.grad_weight)
    steps.launch(kernels::kSparseWeightGradient, problem.vocab * blocks_a_row, args);
}

}  // namespace grpojit::head
