// CISPO clips the importance weight, and keeps every token's gradient.
#pragma once

#include "templates/objective/surrogate.h"

namespace grpojit::kernel {

struct Cispo : Surrogate {
  static Outcome evaluate(const Sample& token, const Sequence& /*sequence*/,
                          const Settings& settings) {
    const Dual weight = clamp(token.ratio, settings.cispo_floor, settings.epsilon_high);
    return {-stop_gradient(weight) * token.advantage * token.logprob, false,
            token.ratio > settings.epsilon_high && token.advantage > 0};
  }
};

}  // namespace grpojit::kernel
