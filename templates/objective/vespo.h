// VESPO weights a whole sequence by a gamma-shaped function of its importance ratio.
#pragma once

#include "templates/objective/surrogate.h"

namespace grpojit::kernel {

struct Vespo : Surrogate {
  static constexpr bool kAppliesImportanceWeight = true;
  static constexpr float kLimit = 20;

  static float bounded(float log_weight) {
    constexpr float kLogOfLeastWeight = -18.420680743952367F;  // log 1e-8
    return clamp(log_weight, kLogOfLeastWeight, kLimit).value;
  }

  // A token that is dropped adds nothing to its sequence's ratio, and has no loss.
  static float kept(float weight, const Settings& settings) {
    const bool drops =
        settings.vespo_drop_zero_weights || settings.sampler_correction != SamplerCorrection::kNone;
    return drops && weight == 0 ? 0 : 1;
  }

  static Summands summands(const Sample& token, const Settings& settings) {
    const float log_ratio =
        clamp(token.log_ratio, -kLimit, kLimit).value + bounded(log(token.token_weight));
    return {0, {kept(token.token_weight, settings) * log_ratio}};
  }

  static Outcome evaluate(const Sample& token, const Sequence& sequence, const Settings& settings) {
    const float u = bounded(sequence.constant_sums[0] + bounded(log(token.sequence_weight)));
    const bool positive = token.advantage >= 0;
    const float k = positive ? settings.vespo_k_pos : settings.vespo_k_neg;
    const float lambda =
        larger(positive ? settings.vespo_lambda_pos : settings.vespo_lambda_neg, 1e-4F);
    const float weight =
        kept(token.token_weight * token.sequence_weight, settings) * exp(k * u - lambda * expm1(u));
    return {-weight * token.advantage * token.logprob};
  }
};

}  // namespace grpojit::kernel
