// The first product's epilogue. It sums each row's exponentials, leaving out the target, and may
// store them. They are measured from an anchor near the target's logit, which is known beforehand.
#pragma once

#include "templates/cuda/epilogue/logits.h"

namespace grpojit::kernel {

// A block that rises further than this above the anchor, as under a very improbable target, takes
// its own maximum instead. Anchors are whole numbers, so moving between them is exact.
inline constexpr float kAnchorHeadroom = 32;

template <typename Fragment>
struct ScoresEpilogue : LogitsProduct {
  static_assert(spec::kTileColumns == kScoreBlockColumns);
  static constexpr int kRows = Fragment::kRows;

  int targets[kRows];
  float anchors[kRows];

  GRPOJIT_INLINE ScoresEpilogue(const ProductArgs& args, const Extent& extent,
                                const Fragment& fragment) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const RowAnchor& row = args.anchors[smaller(fragment.row(r), extent.m - 1)];
      targets[r] = row.target;
      anchors[r] = row.anchor;
    }
  }

  GRPOJIT_INLINE void finish(const ProductArgs& args, const Extent& extent, Fragment& fragment) {
    const float exponent = args.transform.exponent;
    to_logits(args, fragment, 0, Fragment::kPerRow);
    drop_target_and_padding(extent, fragment);
    float highest[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float maxima[4] = {kImpossible, kImpossible, kImpossible, kImpossible};
#pragma unroll
      for (int i = 0; i < Fragment::kPerRow; ++i)
        maxima[i % 4] = at_least(maxima[i % 4], fragment.at(r, i));
      const float maximum =
          at_least(at_least(maxima[0], maxima[1]), at_least(maxima[2], maxima[3]));
      highest[r] = warp_max<Fragment::kLanesPerRow>(maximum);
      if (highest[r] * exponent > anchors[r] + kAnchorHeadroom)
        anchors[r] = ::ceilf(highest[r] * exponent);
    }

    float sums[kRows][2] = {};
    float weighted[kRows][2] = {};
#pragma unroll
    for (int box = 0; box < Fragment::kBoxes; ++box) {
#pragma unroll
      for (int i = box * Fragment::kPerBox; i < (box + 1) * Fragment::kPerBox; ++i) {
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const float v = fma(fragment.at(r, i), exponent, -anchors[r]);
          const float power = fast_exp2(v);
          sums[r][i % 2] += power;
          weighted[r][i % 2] = fma(power, v, weighted[r][i % 2]);
          fragment.at(r, i) = power;
        }
      }
      if (args.store) fragment.store(args.out, box);
    }

    BlockSums* block = args.sums + i64{fragment.tile_column / kScoreBlockColumns} * args.rows.limit;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const BlockSums result{anchors[r], warp_sum<Fragment::kLanesPerRow>(sums[r][0] + sums[r][1]),
                             warp_sum<Fragment::kLanesPerRow>(weighted[r][0] + weighted[r][1]),
                             highest[r]};
      if (fragment.leads_row() && fragment.row(r) < extent.m) block[fragment.row(r)] = result;
    }
  }

  GRPOJIT_INLINE void drop_target_and_padding(const Extent& extent, Fragment& fragment) const {
    if (fragment.tile_column + spec::kTileColumns > extent.n) {
      const int left = extent.n - fragment.first_column();
#pragma unroll
      for (int i = 0; i < Fragment::kPerRow; ++i) {
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          if (Fragment::column_offset(i) >= left) fragment.at(r, i) = kImpossible;
        }
      }
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const bool in_tile = static_cast<u32>(targets[r] - fragment.tile_column) < spec::kTileColumns;
      if (!__any_sync(kAllLanes, in_tile)) continue;
      const int target = targets[r] - fragment.first_column();
#pragma unroll
      for (int i = 0; i < Fragment::kPerRow; ++i) {
        if (Fragment::column_offset(i) == target) fragment.at(r, i) = kImpossible;
      }
    }
  }
};

}  // namespace grpojit::kernel
