// Finishes an unfiltered draw from the head, with the bits that `linear_logprobs` gives on the
// tensor-core routes. Its sums leave out the target, so only the target's block is summed again.
#pragma once

#include "templates/head/fused/row_anchors.h"
#include "templates/sampler/ranks.h"

namespace grpojit::kernel {

static_assert(spec::kThreads == kScoreBlockColumns && kRowParts == kWarpSize);

// A warp calls it, with the block's logits. Every four lanes do what those of a fragment's row do.
GRPOJIT_INLINE BlockSums sum_block(const float* logits, float exponent) {
  float maximum = kImpossible;
  for (int i = 0; i < kScoreBlockColumns; i += kWarpSize)
    maximum = at_least(maximum, logits[i + lane_index()]);
  BlockAdder adder(warp_max(maximum), exponent);
  logits += FragmentLayout::lane_offset(lane_index());
#pragma unroll 8
  for (int i = 0; i < kScoreBlockColumns / FragmentLayout::kLanesPerRow; i += 2) {
    adder.add(logits[FragmentLayout::column_offset(i)], 0);
    adder.add(logits[FragmentLayout::column_offset(i) + 1], 1);
  }
  return adder.total();
}

// One block takes one row. It merges the blocks in the order of `finish_rows`.
GRPOJIT_KERNEL(score_by_sums, ScoreDrawArgs) {
  __shared__ float logits[kScoreBlockColumns];
  constexpr int kFetched = 1024;  // Blocks whose sums load while the anchor is found.
  __shared__ BlockSums fetched[kFetched];
  __shared__ BlockSums target_sums;
  __shared__ BlockSums parts[kRowParts];
  const DrawArgs& draw = args.draw;
  const int row = team.block();
  const DrawnRow drawn = draw.room.draws[row];
  const Token token = draw.batch.tokens[draw.first_row + row];
  if (drawn.scoring != Scoring::kByScores) return;

  // One warp reads these rows, a few loads at a time, and the GEMM has pushed them out of L2.
  constexpr int kLineBytes = 128;
  if (const int byte = team.rank() * kLineBytes; byte / 2 < draw.hidden_size) {
    prefetch_to_l2(draw.weight.row(token.target) + byte);
    prefetch_to_l2(draw.hidden.at(token.sequence, token.position) + byte);
  }
  const int target_block = token.target / kScoreBlockColumns;
  const int id = target_block * kScoreBlockColumns + team.rank();
  logits[team.rank()] =
      id == token.target ? kImpossible : reinterpret_cast<const float*>(draw.logits.row(row))[id];
  team.sync();
  const int blocks = ceil_div(args.rows.vocab, kScoreBlockColumns);
  const auto stored_sums = [&](int block) { return args.rows.sums[i64{block} * draw.rows + row]; };
  RowAnchor anchor{};
  if (warp_index() == 0) {
    anchor = anchor_row(args.rows, row);
  } else if (warp_index() == 1) {
    const BlockSums sums = sum_block(logits, row_transform(draw.transform, token).exponent);
    if (lane_index() == 0) target_sums = sums;
  } else {
    constexpr int kOthers = Team::kSize - 2 * kWarpSize;
#pragma unroll 4
    for (int block = team.rank() - 2 * kWarpSize; block < smaller(blocks, kFetched);
         block += kOthers)
      fetched[block] = stored_sums(block);
  }
  team.sync();
  if (warp_index() != 0) return;

  BlockSums total{anchor.anchor, 0, 0, -kLargestFloat};
#pragma unroll 4
  for (int block = lane_index(); block < blocks; block += kRowParts) {
    BlockSums own = fetched[smaller(block, kFetched - 1)];
    if (block >= kFetched) own = stored_sums(block);
    if (block == target_block) own = target_sums;
    total = merge(total, AnchorShift(own.maximum, anchor.exponent, anchor.anchor).applied_to(own));
  }
  parts[lane_index()] = total;
  __syncwarp();
  if (lane_index() != 0) return;
#pragma unroll 4
  for (int part = 1; part < kRowParts; ++part) total = merge(total, parts[part]);
  publish_draw(draw, token, drawn.place, statistics_of(anchor, total));
}

}  // namespace grpojit::kernel
