// SAPO gates the ratio with a sigmoid in place of a clip.
#pragma once

#include "templates/objective/surrogate.h"

namespace grpojit::kernel {

struct Sapo : Surrogate {
  static Outcome evaluate(const Sample& token, const Sequence& /*sequence*/,
                          const Settings& settings) {
    const float temperature =
        token.advantage > 0 ? settings.sapo_temperature_pos : settings.sapo_temperature_neg;
    return {-4 / temperature * sigmoid(temperature * (token.ratio - 1)) * token.advantage};
  }
};

}  // namespace grpojit::kernel
