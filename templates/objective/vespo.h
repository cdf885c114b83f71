// VESPO weights a whole sequence by a gamma-shaped function of its importance ratio.
#pragma once

#include "templates/objective/surrogate.h"

namespace grpojit::kernel {

struct Vespo : Surrogate {
  static constexpr bool kNeedsSequence = true;
  static constexpr bool kAppliesImportanceWeight = true;

  static float bounded(float log_weight) {
    constexpr float kLogOfLeastWeight = -18.420680743952367F;  // log 1e-8
    return clamp(log_weight, kLogOfLeastWeight, kLogRatioLimit).value;
  }

  static Summands summands(const Sample& token, const Settings& /*settings*/) {
    return {0,
            {clamp(token.log_ratio, -kLogRatioLimit, kLogRatioLimit).value,
             bounded(log(token.importance_weight))}};
  }

  static Outcome evaluate(const Sample& token, const Sequence& sequence, const Settings& settings) {
    const float log_weight = settings.weights_per_sequence ? bounded(log(token.importance_weight))
                                                           : sequence.constant_sums[1];
    const float u = bounded(sequence.constant_sums[0] + log_weight);
    const bool positive = token.advantage >= 0;
    const float k = positive ? settings.vespo_k_pos : settings.vespo_k_neg;
    const float lambda =
        larger(positive ? settings.vespo_lambda_pos : settings.vespo_lambda_neg, 1e-4F);
    return {-exp(k * u - lambda * expm1(u)) * token.advantage * token.logprob};
  }
};

}  // namespace grpojit::kernel
