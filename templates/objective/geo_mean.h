// GMPO takes the geometric mean of a sequence's clipped ratios.
#pragma once

#include "templates/objective/surrogate.h"

namespace grpojit::kernel {

struct GeoMean : Surrogate {
  static constexpr bool kAppliesImportanceWeight = true;

  static Summands summands(const Sample& token, const Settings& settings) {
    Dual clipped = is_nan(token.log_ratio) ? token.log_ratio : 0;
    if (token.advantage > 0) clipped = min(token.log_ratio, settings.epsilon_high);
    if (token.advantage < 0) clipped = max(token.log_ratio, -settings.epsilon_low);
    return {clipped, {token.advantage, log(token.token_weight + settings.geo_mean_weight_epsilon)}};
  }

  static Outcome evaluate(const Sample& token, const Sequence& sequence, const Settings& settings) {
    const float advantage = sequence.constant_sums[0] / token.sequence_length;
    const float weight =
        token.sequence_weight * exp(sequence.constant_sums[1] / token.sequence_length);
    const bool low = token.advantage < 0 && token.log_ratio < -settings.epsilon_low;
    const bool high = token.advantage > 0 && token.log_ratio > settings.epsilon_high;
    return {-advantage * weight * exp(sequence.own_mean), low, high};
  }
};

}  // namespace grpojit::kernel
