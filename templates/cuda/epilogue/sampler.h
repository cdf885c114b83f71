// The sampler's epilogue. It stores the capped logits in fp32 to `destination`, and each block's
// maximum and mass to `partial`.
#pragma once

#include "templates/abi/sampler.h"
#include "templates/cuda/epilogue/logits.h"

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
      float maxima[2] = {kImpossible, kImpossible};
#pragma unroll
      for (int i = 0; i < Fragment::kPerRow; i += 2) {
        const float2 pair{fragment.at(r, i), fragment.at(r, i + 1)};
        if (exists) *reinterpret_cast<float2*>(logits + Fragment::column_offset(i)) = pair;
        maxima[0] = at_least(maxima[0], pair.x);
        maxima[1] = at_least(maxima[1], pair.y);
      }
      const float maximum = warp_max<Fragment::kLanesPerRow>(at_least(maxima[0], maxima[1]));
      float masses[2] = {};
#pragma unroll
      for (int i = 0; i < Fragment::kPerRow; ++i)
        masses[i % 2] += fast_exp2((fragment.at(r, i) - maximum) * exponents[r]);
      const float mass = warp_sum<Fragment::kLanesPerRow>(masses[0] + masses[1]);
      if (exists && fragment.leads_row())
        reinterpret_cast<BlockMass*>(args.partial.row(
            fragment.row(r)))[fragment.tile_column / kScoreBlockColumns] = {maximum, mass};
    }
  }
};

}  // namespace grpojit::kernel
