// DPPO drops a token whose probability, not its ratio, has moved too far.
#pragma once

#include "templates/objective/surrogate.h"

namespace grpojit::kernel {

struct Dppo : Surrogate {
  static Outcome evaluate(const Sample& token, const Sequence& /*sequence*/,
                          const Settings& settings) {
    const float shift = exp(token.logprob.value) - exp(token.old_logprob);
    const bool low = shift < -settings.epsilon_low && token.advantage <= 0;
    const bool high = shift > settings.epsilon_high && token.advantage > 0;
    if (low || high) return {0, low, high};
    return {-stop_gradient(min(token.ratio, settings.delta)) * token.advantage * token.logprob};
  }
};

}  // namespace grpojit::kernel
