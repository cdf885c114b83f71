// The first product's epilogue. It sums each row's exponentials, leaving out the target, and may
// store them. Both come out measured from an anchor near the target's logit, which is known
// beforehand.
#pragma once

#include "templates/head/fused/block_sums.h"
#include "templates/head/fused/logits_epilogue.h"
#include "templates/head/top_contest.h"

namespace grpojit::kernel {

template <typename Fragment>
struct ScoresEpilogue : LogitsProduct {
  static_assert(spec::kTileColumns == kScoreBlockColumns);
  static constexpr int kRows = Fragment::kRows;

  int targets[kRows];
  float anchors[kRows];
  float exponents[kRows];

  GRPOJIT_INLINE ScoresEpilogue(const ProductArgs& args, const Extent& extent,
                                const Fragment& fragment) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const RowAnchor& row = args.anchors[smaller(fragment.row(r), extent.m - 1)];
      targets[r] = row.target;
      anchors[r] = row.anchor;
      exponents[r] = row.exponent;
    }
  }

  GRPOJIT_INLINE void finish(const ProductArgs& args, const Extent& extent, Fragment& fragment) {
    to_logits(args, fragment, 0, Fragment::kPerRow);
    float logit_sums[kRows] = {};
    if constexpr (spec::kMeanLogits) sum_logits(extent, fragment, logit_sums);
    fill_padding(extent, fragment, kImpossible);
    drop_targets(args, extent, fragment);
    BlockAdder adders[kRows];
    AnchorShift shifts[kRows];
    float factors[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      adders[r] = {row_maximum(fragment, r), exponents[r]};
      shifts[r] = {adders[r].maximum, exponents[r], anchors[r]};
      factors[r] = shifts[r].factor;
    }

    const bool stores = args.store && fragment.tile_column < args.stored_columns;
    float squares[kRows][2] = {};
#pragma unroll
    for (int box = 0; box < Fragment::kBoxes; ++box) {
#pragma unroll
      for (int i = box * Fragment::kPerBox; i < (box + 1) * Fragment::kPerBox; ++i) {
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const float power = adders[r].add(fragment.at(r, i), i);
          if constexpr (spec::kSquares) squares[r][i % 2] = fma(power, power, squares[r][i % 2]);
          fragment.at(r, i) = power;
        }
      }
      if (stores) fragment.store(args.out, box, factors);
    }

    const i64 block = i64{fragment.tile_column / kScoreBlockColumns} * args.rows.limit;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const BlockSums result = shifts[r].applied_to(adders[r].total());
      const bool writes = fragment.leads_row() && fragment.row(r) < extent.m;
      if (writes) args.sums[block + fragment.row(r)] = result;
      if constexpr (spec::kSquares || spec::kMeanLogits) {
        const BlockExtras extras{
            factors[r] * factors[r] *
                warp_sum<Fragment::kLanesPerRow>(squares[r][0] + squares[r][1]),
            warp_sum<Fragment::kLanesPerRow>(logit_sums[r])};
        if (writes) args.block_extras[block + fragment.row(r)] = extras;
      }
    }
  }

  GRPOJIT_INLINE static void sum_logits(const Extent& extent, Fragment& fragment,
                                        float (&totals)[kRows]) {
    fill_padding(extent, fragment, 0);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float sums[4] = {};
#pragma unroll
      for (int i = 0; i < Fragment::kPerRow; ++i) sums[i % 4] += fragment.at(r, i);
      totals[r] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
      // The compiler would put the sum off until it is stored, and keep every logit until then.
      asm volatile("" : "+f"(totals[r]));
    }
  }

  GRPOJIT_INLINE void drop_targets(const ProductArgs& args, const Extent& extent,
                                   Fragment& fragment) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const bool in_tile = static_cast<u32>(targets[r] - fragment.tile_column) < spec::kTileColumns;
      if (!__any_sync(kAllLanes, in_tile)) continue;
      const int target = targets[r] - fragment.first_column();
      TopContest contest;
#pragma unroll
      for (int i = 0; i < Fragment::kPerRow; ++i) {
        if constexpr (spec::kTop1)
          contest.add(fragment.at(r, i), Fragment::column_offset(i), target);
        if (Fragment::column_offset(i) == target) fragment.at(r, i) = kImpossible;
      }
      // The target's logit is taken from this GEMM, and not from the dot product before it, so that
      // equal rows of the weight tie exactly.
      if constexpr (spec::kTop1) {
        contest.reduce([](float y) { return warp_max<Fragment::kLanesPerRow>(y); });
        if (in_tile && fragment.leads_row() && fragment.row(r) < extent.m) {
          args.extras[args.rows.token(fragment.row(r))] = {.to_beat = contest.to_beat(targets[r]),
                                                           .target = contest.target};
        }
      }
    }
  }
};

}  // namespace grpojit::kernel
