// The sums over one block of a row's columns on the tensor-core routes. They are taken from the
// block's own anchor, and then moved to the row's, which depends on the target. So the sampler can
// take them before it has drawn one. Anchors are whole numbers, and moving between them is exact.
#pragma once

#include "templates/device/cuda/team.h"
#include "templates/device/tile_layout.h"
#include "templates/head/softmax.h"

namespace grpojit::kernel {

// Below this, whole numbers would be too far apart in a float.
inline constexpr float kLeastAnchor = -0x1p22F;
// A block that rises further than this above the row's anchor, as under a very improbable target,
// keeps its own.
inline constexpr float kAnchorHeadroom = 32;

GRPOJIT_INLINE float block_anchor(float maximum, float exponent) {
  return larger(::ceilf(maximum * exponent), kLeastAnchor);
}

// Adds up a thread's columns of a block, in the order of a GEMM's fragment.
struct BlockAdder {
  float maximum;
  float exponent;
  float anchor;
  float sums[2] = {};
  float weighted[2] = {};

  BlockAdder() = default;
  BlockAdder(float its_maximum, float its_exponent)
      : maximum(its_maximum), exponent(its_exponent), anchor(block_anchor(maximum, exponent)) {}

  // `y` is the thread's i-th logit. Gives its exponential.
  GRPOJIT_INLINE float add(float y, int i) {
    const float v = fma(y, exponent, -anchor);
    const float power = fast_exp2(v);
    sums[i % 2] += power;
    weighted[i % 2] = fma(power, v, weighted[i % 2]);
    return power;
  }

  // The whole warp calls it.
  GRPOJIT_INLINE BlockSums total() const {
    constexpr int kLanes = FragmentLayout::kLanesPerRow;
    return {anchor, warp_sum<kLanes>(sums[0] + sums[1]),
            warp_sum<kLanes>(weighted[0] + weighted[1]), maximum};
  }
};

// The move from a block's own anchor to its row's.
struct AnchorShift {
  float anchor;
  float factor;

  AnchorShift() = default;
  AnchorShift(float maximum, float exponent, float row_anchor) {
    const float own = block_anchor(maximum, exponent);
    anchor = own > row_anchor + kAnchorHeadroom ? own : row_anchor;
    factor = fast_exp2(own - anchor);
  }

  GRPOJIT_INLINE BlockSums applied_to(const BlockSums& own) const {
    return {anchor, factor * own.sum, factor * fma(own.anchor - anchor, own.sum, own.weighted),
            own.maximum};
  }
};

}  // namespace grpojit::kernel
