#include "lib/head/entries.h"

#include <algorithm>

namespace grpojit::head {
namespace {

// Whether the logits of a dense row's entries are read from the fp32 logits of a portable route.
// From hidden states they are otherwise dot products.
bool reads_dense_rows(const Steps& steps) {
  return steps.problem.support && steps.problem.is_linear() &&
         !kernels::uses_wgmma(steps.dense_route);
}

abi::EntryArgs entry_args(const Steps& steps, const abi::RowList& rows = {}) {
  const Call& call = steps.call;
  const Problem& problem = steps.problem;
  const Buffers& buffers = steps.buffers;
  return {.batch = buffers.batch,
          .dense_statistics = buffers.dense_statistics,
          .rows = rows,
          .entries = buffers.entries,
          .by_column = buffers.entries_by_column,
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
          .scaled_anchors = kernels::uses_wgmma(steps.dense_route)};
}

// The contiguous buffer of a shard's score log-probs, addressed like the score ids.
abi::ListField score_sums_of(const Steps& steps) {
  const Call& call = steps.call;
  abi::ListField sums{.rows = {.data = reinterpret_cast<char*>(steps.buffers.score_sums)},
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
  if (!problem.has_entries()) return;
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

void read_entry_logits(Steps& steps, const abi::RowList& rows, const abi::Field& logits) {
  if (!reads_dense_rows(steps)) return;
  abi::EntryArgs args = entry_args(steps, rows);
  args.input = logits;
  steps.launch(kernels::kReadEntryLogits, rows.limit, args);
}

abi::RowList dense_rows(Steps& steps, Products& products, const abi::RowList& rows) {
  if (steps.schedule.sparse_entries == 0 || steps.problem.needs_dense_statistics()) return rows;
  const Buffers& buffers = steps.buffers;
  int* bounds = buffers.batch.summary->dense_bounds;
  steps.launch(kernels::kListDenseRows, 1,
               {.rows = rows,
                .ranges = buffers.entries.ranges,
                .tokens = buffers.dense_rows,
                .bounds = bounds});
  return products.narrow(
      {.tokens = buffers.dense_rows, .bounds = bounds, .total = bounds + 1, .limit = rows.limit});
}

void normalise_over_supports(Steps& steps, const abi::RowList& rows) {
  if (!steps.problem.support) return;
  const abi::EntryArgs args = entry_args(steps, rows);
  steps.launch(kernels::kSumSupports, rows.limit, args);
  if (steps.problem.sharded) steps.merge_shards(steps.buffers.batch, {}, /*scaled_anchors=*/false);
  steps.launch_threads(kernels::kPublishSupports, rows.limit, args);
}

void publish_score_logprobs(Steps& steps) {
  if (!steps.problem.scored || steps.problem.is_backward()) return;
  const Shape& shape = steps.call.shape;
  abi::EntryArgs args = entry_args(steps);
  // A flat tensor may have ids and no tokens.
  const int blocks = std::max(shape.tokens, 1);
  args.score_sums = steps.problem.sharded ? score_sums_of(steps) : args.score_logprobs;
  steps.launch(kernels::kScoreEntries, blocks, args);
  if (!steps.problem.sharded) return;
  steps.all_reduce(steps.buffers.score_sums, shape.score_ids);
  steps.launch(kernels::kSpreadScores, blocks, args);
}

void differentiate_entries(Steps& steps, const abi::RowList& rows) {
  if (steps.problem.has_entries())
    steps.launch(kernels::kDifferentiateEntries, rows.limit, entry_args(steps, rows));
}

void patch_entries(Steps& steps, const abi::RowList& rows, const abi::Field& gradient, Slab slab) {
  if (!steps.problem.has_entries()) return;
  const bool listed = rows.tokens != nullptr;
  abi::EntryArgs args = entry_args(steps, rows);
  args.input = gradient;
  args.row_scales = listed ? steps.buffers.selection.scales + rows.skip : nullptr;
  args.first_column = slab.first;
  args.columns = slab.columns;
  steps.launch(kernels::kPatchEntries, listed ? rows.limit : steps.call.shape.tokens, args);
}

void gather_gradients(Steps& steps) {
  const Problem& problem = steps.problem;
  if (steps.schedule.sparse_entries == 0) return;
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
