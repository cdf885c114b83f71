// What the epilogues of hidden * weight^T share.
#pragma once

#include "templates/device/cuda/team.h"
#include "templates/gemm/tile_order.h"
#include "templates/head/softmax.h"

namespace grpojit::kernel {

struct LogitsProduct {
  using Args = ProductArgs;
  static constexpr bool kTransposeA = false;
  static constexpr bool kTransposeB = false;
  static constexpr bool kSplits = false;

  static Extent extent(const ProductArgs& args) {
    return {args.rows.count(), args.columns, args.hidden};
  }

  template <typename Fragment>
  GRPOJIT_INLINE static void fill_padding(const Extent& extent, Fragment& fragment, float value) {
    if (fragment.tile_column + spec::kTileColumns <= extent.n) return;
    const int left = extent.n - fragment.first_column();
#pragma unroll
    for (int i = 0; i < Fragment::kPerRow; ++i) {
#pragma unroll
      for (int r = 0; r < Fragment::kRows; ++r) {
        if (Fragment::column_offset(i) >= left) fragment.at(r, i) = value;
      }
    }
  }

  // Over the tile's columns of one of the thread's rows.
  template <typename Fragment>
  GRPOJIT_INLINE static float row_maximum(Fragment& fragment, int r) {
    float maxima[4] = {kImpossible, kImpossible, kImpossible, kImpossible};
#pragma unroll
    for (int i = 0; i < Fragment::kPerRow; ++i)
      maxima[i % 4] = at_least(maxima[i % 4], fragment.at(r, i));
    return warp_max<Fragment::kLanesPerRow>(
        at_least(at_least(maxima[0], maxima[1]), at_least(maxima[2], maxima[3])));
  }

  // Adds the bias to a thread's columns [begin, end), and caps them.
  template <typename Fragment>
  GRPOJIT_INLINE static void to_logits(const ProductArgs& args, Fragment& fragment, int begin,
                                       int end) {
#pragma unroll
    for (int i = begin; i < end; i += 2) {
      float2 bias{};
      if constexpr (spec::kBias) {
        bias = __ldg(
            reinterpret_cast<const float2*>(args.bias + args.first_column + fragment.column(i)));
        bias = {larger(bias.x, kImpossible), larger(bias.y, kImpossible)};
      }
#pragma unroll
      for (int r = 0; r < Fragment::kRows; ++r) {
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          float& value = fragment.at(r, i + j);
          if constexpr (spec::kBias) value += j == 0 ? bias.x : bias.y;
          if constexpr (spec::kSoftcap)
            value = larger(capped<true>(value, args.transform), kImpossible);
        }
      }
    }
  }
};

}  // namespace grpojit::kernel
