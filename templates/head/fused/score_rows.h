// The kernels before and after the tensor-core products that work row by row. The stored scores
// are E = 2^(y k - anchor) in bf16, with minus the sum of the others in the target's column, so
// that a row of them is a multiple of the row's logit gradient.
#pragma once

#include "templates/device/runs.h"
#include "templates/head/fused/row_anchors.h"
#include "templates/head/softmax.h"
#include "templates/head/tokens.h"
#include "templates/head/top_contest.h"

namespace grpojit::kernel {

static_assert(spec::kThreads == kScoreRowThreads);

// A whole row never sums to this: its scores are at most 2^32, and it has at most 2^30.
inline constexpr float kMostLog2Sum = 63;

GRPOJIT_INLINE BFloat16* scores_of(const ScoreRowArgs& args, int row) {
  return reinterpret_cast<BFloat16*>(args.scores.row(row));
}

// Replaces each score of a row with `update(column, score)`. Rows are padded to whole octets.
template <typename Update>
GRPOJIT_INLINE void update_scores(const ScoreRowArgs& args, int row, Update update) {
  constexpr int kUnroll = 4;
  auto* octets = reinterpret_cast<Octet*>(scores_of(args, row));
  const int count = ceil_div(args.stored_columns, 8);
  for (int first = static_cast<int>(threadIdx.x); first < count;
       first += kUnroll * spec::kThreads) {
    uint4 loaded[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int index = first + i * spec::kThreads;
      if (index < count) loaded[i] = *reinterpret_cast<const uint4*>(octets + index);
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int index = first + i * spec::kThreads;
      if (index >= count) continue;
      u32 words[4] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        words[j] = round_pair(
            update(index * 8 + 2 * j, __uint_as_float(words[j] << 16)),
            update(index * 8 + 2 * j + 1, __uint_as_float(words[j] & 0xffff0000U)), BFloat16{});
      }
      *reinterpret_cast<uint4*>(octets + index) =
          make_uint4(words[0], words[1], words[2], words[3]);
    }
  }
}

// Gathers each row's hidden states, and finds its target's logit on the way. One warp takes one
// row. The first GEMM also reads some rows past the last, and stores nothing of them that is used.
GRPOJIT_KERNEL(anchor_rows, ScoreRowArgs) {
  const int row = team.block() * kScoreRowsPerBlock + warp_index();
  if (row >= args.rows.count()) return;
  const RowAnchor anchor = anchor_row(args, row);
  if (lane_index() == 0) args.anchors[row] = anchor;
}

// Adds up each row's blocks, and finishes its stored scores.
GRPOJIT_KERNEL(finish_rows, ScoreRowArgs) {
  __shared__ BlockSums parts[kRowParts][kScoreRowsPerBlock];
  __shared__ BlockSums totals[kScoreRowsPerBlock];
  const int first_row = team.block() * kScoreRowsPerBlock;
  const int rows = smaller(args.rows.count() - first_row, kScoreRowsPerBlock);
  if (rows <= 0) return;
  const int slot = team.rank() % kScoreRowsPerBlock;
  const int row = first_row + smaller(slot, rows - 1);
  const auto sums_of = [&](int of_row, int block) {
    return args.sums[i64{block} * args.rows.limit + of_row];
  };

  const RowAnchor anchor = args.anchors[row];
  BlockSums total{anchor.anchor, 0, 0, -kLargestFloat};
  const int blocks = ceil_div(args.vocab, kScoreBlockColumns);
#pragma unroll 8
  for (int block = team.rank() / kScoreRowsPerBlock; block < blocks; block += kRowParts) {
    total = merge(total, sums_of(row, block));
  }
  parts[team.rank() / kScoreRowsPerBlock][slot] = total;
  team.sync();
  if (team.rank() < rows) {
#pragma unroll 4
    for (int part = 1; part < kRowParts; ++part) total = merge(total, parts[part][slot]);
    totals[slot] = total;
    const int index = args.rows.token(row);
    publish_statistics(args.batch, args.outputs, index, args.batch.tokens[index],
                       statistics_of(anchor, total));
  }
  if (args.scores.data == nullptr) return;
  team.sync();

  // Where some block left the row's anchor, bring all to the highest.
#pragma unroll 1
  for (int i = 0; i < rows; ++i) {
    const float highest = totals[i].anchor;
    if (!(highest > args.anchors[first_row + i].anchor)) continue;
    update_scores(args, first_row + i, [&](int column, float score) {
      return score * fast_exp2(sums_of(first_row + i, column / 8 * 8 / kScoreBlockColumns).anchor -
                               highest);
    });
  }
  team.sync();
  if (team.rank() >= rows) return;
  if (anchor.target < args.stored_columns) assign(scores_of(args, row)[anchor.target], -total.sum);
  args.best_others[args.rows.token(row)] =
      fast_exp2(fma(total.maximum, anchor.exponent, -total.anchor));
}

// Adds up each row's blocks for the extra statistics, after `finish_rows`. One thread takes one
// row.
GRPOJIT_KERNEL(sum_block_extras, ScoreRowArgs) {
  const int row = team.block() * spec::kThreads + team.rank();
  if (row >= args.rows.count()) return;
  const int index = args.rows.token(row);
  const RowAnchor own = args.anchors[row];
  const float anchor = args.batch.statistics[index].anchor;
  const bool foreign = own.target == kForeign;
  const int target_block = own.target / kScoreBlockColumns;
  double squares = exp2(2 * fma(own.target_logit, own.exponent, -anchor));
  double sum = 0;
  TopContest blocks;
#pragma unroll 8
  for (int block = 0; block < ceil_div(args.vocab, kScoreBlockColumns); ++block) {
    const i64 place = i64{block} * args.rows.limit + row;
    const BlockSums sums = args.sums[place];
    const BlockExtras extras = args.block_extras[place];
    squares += extras.squares * fast_exp2(2 * (sums.anchor - anchor));
    sum += extras.sum;
    blocks.add(sums.maximum, block, target_block);
  }
  // The epilogue has settled the contest within the target's own block.
  const RowExtras within =
      foreign ? RowExtras{.to_beat = -infinity(), .target = -infinity()} : args.extras[index];
  args.extras[index] = {
      .squares = static_cast<float>(squares),
      .mean = sum < kImpossible / 2 ? -infinity() : static_cast<float>(sum / args.whole_vocab),
      .to_beat = at_least(blocks.to_beat(own.target), within.to_beat),
      .target = within.target};
}

GRPOJIT_INLINE RowGradient gradient_of(const ScoreRowArgs& args, int index) {
  const Token token = args.batch.tokens[index];
  return row_gradient(token.target, args.batch.statistics[index], args.batch.coefficients[index],
                      row_transform(args.transform, token), false);
}

// What the lean route's epilogue needs of each row. One thread takes one row.
GRPOJIT_KERNEL(describe_rows, ScoreRowArgs) {
  const int row = team.block() * spec::kThreads + team.rank();
  if (row >= args.rows.count()) return;
  args.gradients[row] = gradient_of(args, args.rows.token(row));
  // Unlike kept scores, a slab is the logit gradient itself.
  args.row_scales[args.rows.skip + row] = 1;
}

}  // namespace grpojit::kernel
