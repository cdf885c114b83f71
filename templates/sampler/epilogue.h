// The sampler's epilogue. It stores the capped logits in fp32 to `destination`, each block's
// maximum and mass to `partial`, and the trainer's sums, from each block's own anchor, to `sums`.
#pragma once

#include "templates/head/fused/block_sums.h"
#include "templates/head/fused/logits_epilogue.h"
#include "templates/sampler/args.h"

namespace grpojit::kernel {

template <typename Fragment>
struct SamplerEpilogue : LogitsProduct {
  static_assert(spec::kTileColumns == kScoreBlockColumns);

  float exponents[Fragment::kRows];

  GRPOJIT_INLINE SamplerEpilogue(const ProductArgs& args, const Extent& extent,
                                 const Fragment& fragment) {
#pragma unroll
    for (int r = 0; r < Fragment::kRows; ++r) {
      const Token& token = args.tokens[args.rows.skip + smaller(fragment.row(r), extent.m - 1)];
      exponents[r] = row_transform(args.transform, token).exponent;
    }
  }

  GRPOJIT_INLINE void finish(const ProductArgs& args, const Extent& extent, Fragment& fragment) {
    if (fragment.warp_row >= extent.m) return;
    to_logits(args, fragment, 0, Fragment::kPerRow);
    fill_padding(extent, fragment, kImpossible);
#pragma unroll
    for (int r = 0; r < Fragment::kRows; ++r) {
      const bool exists = fragment.row(r) < extent.m;
      float* logits =
          reinterpret_cast<float*>(args.destination.row(fragment.row(r))) + fragment.first_column();
      BlockAdder adder(row_maximum(fragment, r), exponents[r]);
#pragma unroll
      for (int i = 0; i < Fragment::kPerRow; i += 2) {
        const float2 pair{fragment.at(r, i), fragment.at(r, i + 1)};
        if (exists) *reinterpret_cast<float2*>(logits + Fragment::column_offset(i)) = pair;
        adder.add(pair.x, i);
        adder.add(pair.y, i + 1);
      }
      const BlockSums sums = adder.total();
      const float mass = block_mass(fragment, r, sums);
      if (!exists || !fragment.leads_row()) continue;
      const int block = fragment.tile_column / kScoreBlockColumns;
      args.sums[i64{block} * args.rows.limit + fragment.row(r)] = sums;
      reinterpret_cast<BlockMass*>(args.partial.row(fragment.row(r)))[block] = {sums.maximum, mass};
    }
  }

  // The trainer's sum, measured from the maximum. At an extreme logit or temperature the anchor may
  // be too far from that, and the sum is taken again.
  GRPOJIT_INLINE float block_mass(Fragment& fragment, int r, const BlockSums& sums) const {
    const float top = fma(sums.maximum, exponents[r], -sums.anchor);
    const bool is_near = abs(top) <= 2;
    float mass = 0;
    if (!__all_sync(kAllLanes, is_near)) {
#pragma unroll
      for (int i = 0; i < Fragment::kPerRow; ++i)
        mass += fast_exp2((fragment.at(r, i) - sums.maximum) * exponents[r]);
      mass = warp_sum<Fragment::kLanesPerRow>(mass);
    }
    return is_near ? sums.sum / fast_exp2(top) : mass;
  }
};

}  // namespace grpojit::kernel
