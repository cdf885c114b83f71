// The sampler's kernels before the draw, which leave a maximum and a mass for each block of
// columns.
#pragma once

#include "templates/sampler/whole_row.h"

namespace grpojit::kernel {

// Kernels before the draw do this, so that it can report to the word.
GRPOJIT_INLINE void clear_status(const DrawArgs& args, Team team) {
  if (args.status != nullptr && args.first_row == 0 && team.block() == 0 && team.rank() == 0)
    *args.status = 0;
}

// Readies the GEMM's operands, and the batch that the fused route's kernels read. One block takes
// one row.
GRPOJIT_KERNEL(stage_head, DrawArgs) {
  clear_status(args, team);
  const int index = args.first_row + team.block();
  const bool is_padding = team.block() >= args.rows;
  const Token token = is_padding ? Token{} : token_at(args, index);
#pragma unroll 1
  for (int column = team.rank() * kRun; column < args.hidden_size; column += Team::kSize * kRun) {
    const int left = args.hidden_size - column;
    float values[kRun] = {};
    if (!is_padding)
      load_run(args.hidden.at(token.sequence, token.position), args.hidden.element, column, left,
               values);
    store_run(args.staged_hidden.row(team.block()), args.staged_hidden.element, column, left,
              values);
  }
  if (args.bias.data != nullptr && args.first_row == 0) {
#pragma unroll 1
    for (i64 id = i64{team.block()} * Team::kSize + team.rank(); id < spec::kVocab;
         id += i64{args.staged_rows} * Team::kSize)
      args.staged_bias[id] =
          read_float(args.bias.data + id * element_bytes(args.bias.element), args.bias.element);
  }
  if (team.rank() != 0 || is_padding) return;
  args.batch.tokens[index] = token;
  args.batch.live[index] = index;
  if (index == 0) *args.batch.summary = {.live_bounds = {0, args.batch.token_count}};
}

GRPOJIT_INLINE void weigh_slice(const DrawArgs& args, const SampledRow& row) {
  const Team team = row.team;
  // The fused GEMM's masses stand unless the mask changes them.
  bool is_stale = !args.fused;
  for (int i = 0; args.fused && i < kBlocksPerGroup; ++i) {
    const int column = run_column(first_block_of_group(team) + i, 0, lane_of(team));
    is_stale |= row.permitted(column) != row.existing(column);
  }
  if (group_ballot(is_stale) == 0) return;
  SliceShare(row).for_each(row, [&](int block, const BlockLogits& logits) {
    float maximum = -kLargestFloat;
    logits.for_each([&](int /*id*/, float y) { maximum = at_least(y, maximum); });
    maximum = group_max(maximum);
    ThreadSum sum = 0;
    logits.for_each([&](int /*id*/, float y) { sum += row.power(y, maximum); });
    sum = group_sum(sum);
    if (lane_of(team) == 0 && block < kColumnBlocks)
      row.masses[block] = {maximum, static_cast<float>(sum)};
  });
}

// One block takes one slice of a row.
GRPOJIT_KERNEL(weigh_blocks, DrawArgs) {
  clear_status(args, team);
  const SampledRow row(args, team, row_of_slice(team));
  const bool needs_spans = !args.fused && !RowFilters(args.filters, row.token).any();
  if (!needs_spans || !spans_weigh_blocks(row)) weigh_slice(args, row);
  if (needs_spans) sum_spans_of_slice(args, row);
}

}  // namespace grpojit::kernel
