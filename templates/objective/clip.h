// PPO's clipped surrogate. `delta` caps the ratio where the advantage is negative.
#pragma once

#include "templates/objective/surrogate.h"

namespace grpojit::kernel {

struct Clip : Surrogate {
  static Outcome evaluate(const Sample& token, const Sequence& /*sequence*/,
                          const Settings& settings) {
    const float low = 1 - settings.epsilon_low;
    const float high = 1 + settings.epsilon_high;
    const Dual free = min(token.ratio, settings.delta) * token.advantage;
    const Dual clipped = clamp(token.ratio, low, high) * token.advantage;
    const bool clipped_low = token.advantage < 0 && token.ratio < low;
    const bool clipped_high = token.advantage > 0 && token.ratio > high;
    return {-min(free, clipped), clipped_low, clipped_high};
  }
};

}  // namespace grpojit::kernel
