// From a tile's dot products to its weights. Exponents are in base 2.
#pragma once

#include "templates/attention/sm90/tiles.h"

namespace grpojit::kernel {

inline constexpr float kLog2OfE = 1.4426950408889634F;

// Under a softcap, a score is the hyperbolic tangent. The one-instruction tangent has only 11 bits,
// and the cap would multiply its error.
template <int kColumns>
GRPOJIT_INLINE void cap_scores(const AttentionArgs& call, Sums<kColumns>& scores) {
  if constexpr (spec::kCapped) {
    const float slope = __fdividef(2 * kLog2OfE * call.scale, call.softcap);
#pragma unroll
    for (float& score : scores.values) {
      float share = 1 + fast_exp2(score * slope);
      asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(share));
      score = fma(share, -2, 1);
    }
  }
}

GRPOJIT_INLINE float exponent_per_score(const AttentionArgs& call) {
  return (spec::kCapped ? call.softcap : call.scale) * kLog2OfE;
}

// The softmax of a thread's two rows, over the tiles so far.
struct RunningSoftmax {
  float top[2] = {-kLargestFloat, -kLargestFloat};  // Exponents.
  float sum[2] = {0, 0};                            // Over this lane's columns only.

  // Turns scores into weights. Earlier sums of each row must be multiplied by its `shrink`.
  template <int kColumns>
  GRPOJIT_INLINE void add(const AttentionArgs& call, Sums<kColumns>& scores, float (&shrink)[2]) {
    const float unit = exponent_per_score(call);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float largest[2] = {scores.at(r, 0), scores.at(r, 1)};
#pragma unroll
      for (int i = 2; i < scores.kPerRow; ++i)
        largest[i % 2] = at_least(largest[i % 2], scores.at(r, i));
      const float new_top = at_least(warp_max<4>(at_least(largest[0], largest[1])) * unit, top[r]);
      shrink[r] = fast_exp2(top[r] - new_top);
      top[r] = new_top;
      sum[r] *= shrink[r];
    }
#pragma unroll
    for (int i = 0; i < scores.kPerRow; ++i) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        scores.at(r, i) = fast_exp2(fma(scores.at(r, i), unit, -top[r]));
        sum[r] += scores.at(r, i);
      }
    }
  }
};

// Recomputes the weights in the backward, rounded. Each score becomes its weight's factor in the
// score's gradient: the weight, times the softcap's slope.
template <int kColumns, typename Log2Sum>
GRPOJIT_INLINE void recompute_weights(const AttentionArgs& call, Sums<kColumns>& scores,
                                      Rounded<kColumns>& rounded, Log2Sum log2_sum) {
  const float unit = exponent_per_score(call);
#pragma unroll
  for (int i = 0; i < scores.kPerRow; i += 2) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float weights[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        float& score = scores.at(r, i + j);
        weights[j] = fast_exp2(fma(score, unit, -log2_sum(r, i + j)));
        // The clamp keeps a hidden pair's infinity out.
        score = spec::kCapped ? weights[j] * __saturatef(fma(-score, score, 1)) : weights[j];
      }
      rounded.words[i + r] = round_pair(weights[0], weights[1], spec::Input{});
    }
  }
}

// The gradient of the scores, but for the scale, from that of the weights.
template <int kColumns, typename Delta>
GRPOJIT_INLINE void differentiate_softmax(Sums<kColumns>& factors, Sums<kColumns>& grad_weights,
                                          Rounded<kColumns>& grad_scores, Delta delta) {
#pragma unroll
  for (int i = 0; i < factors.kPerRow; ++i) {
#pragma unroll
    for (int r = 0; r < 2; ++r)
      grad_weights.at(r, i) = factors.at(r, i) * (grad_weights.at(r, i) - delta(r, i));
  }
  grad_scores.round(grad_weights);
}

}  // namespace grpojit::kernel
