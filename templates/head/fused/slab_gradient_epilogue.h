// The lean route's epilogue: turns a recomputed slab of logits into its gradient, and stores that.
#pragma once

#include "templates/head/fused/logits_epilogue.h"

namespace grpojit::kernel {

template <typename Fragment>
struct SlabGradientEpilogue : LogitsProduct {
  static constexpr int kRows = Fragment::kRows;

  RowGradient rows[kRows];

  GRPOJIT_INLINE SlabGradientEpilogue(const ProductArgs& args, const Extent& extent,
                                      const Fragment& fragment) {
    // The weight product reads rows past the last, so they must come out as 0.
    const RowGradient padding{kMasked, 0, 0, 0, -kImpossible, 0};
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      rows[r] = fragment.row(r) < extent.m ? args.gradients[fragment.row(r)] : padding;
    }
  }

  GRPOJIT_INLINE void finish(const ProductArgs& args, const Extent& /*extent*/,
                             Fragment& fragment) {
#pragma unroll
    for (int box = 0; box < Fragment::kBoxes; ++box) {
      const int begin = box * Fragment::kPerBox;
      to_logits(args, fragment, begin, begin + Fragment::kPerBox);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const int target = rows[r].target - args.first_column - fragment.first_column();
#pragma unroll
        for (int i = begin; i < begin + Fragment::kPerBox; ++i) {
          const float y = fragment.at(r, i);
          const float v = fma(y, rows[r].exponent, -rows[r].anchor) - rows[r].log2_sum;
          const float others = fast_exp2(v) * fma(v, rows[r].linear, rows[r].constant);
          const float gradient = Fragment::column_offset(i) == target ? rows[r].at_target : others;
          fragment.at(r, i) = through_cap<spec::kSoftcap>(gradient, y);
        }
      }
      fragment.store(args.out, box);
    }
  }
};

}  // namespace grpojit::kernel
