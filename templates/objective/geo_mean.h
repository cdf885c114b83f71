// GMPO takes the geometric mean of a sequence's clipped ratios.
#pragma once

#include "templates/objective/surrogate.h"

namespace grpojit::kernel {

struct GeoMean : Surrogate {
  static constexpr bool kNeedsSequence = true;
  static constexpr bool kAppliesImportanceWeight = true;

  static Summands summands(const Sample& token, const Settings& settings) {
    Dual clipped = 0;
    if (token.advantage > 0) clipped = min(token.log_ratio, settings.epsilon_high);
    if (token.advantage < 0) clipped = max(token.log_ratio, -settings.epsilon_low);
    return {clipped, {token.advantage, log(token.importance_weight)}};
  }

  static Outcome evaluate(const Sample& token, const Sequence& sequence, const Settings& settings) {
    const float advantage = sequence.constant_sums[0] / sequence.length;
    const float weight = exp(sequence.constant_sums[1] / sequence.length);
    return {-advantage * weight * exp(sequence.own_mean),
            token.log_ratio < -settings.epsilon_low &&
                token.advantage<0, token.log_ratio> settings.epsilon_high && token.advantage > 0};
  }
};

}  // namespace grpojit::kernel
