// The plain policy gradient.
#pragma once

#include "templates/objective/surrogate.h"

namespace grpojit::kernel {

struct Reinforce : Surrogate {
  static Outcome evaluate(const Sample& token, const Sequence& /*sequence*/,
                          const Settings& /*settings*/) {
    return {-token.advantage * token.logprob};
  }
};

}  // namespace grpojit::kernel
