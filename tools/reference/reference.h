// The objective in float64, written straight from docs/objectives.md. It shares no arithmetic with
// the library, and takes the loss's derivatives by finite differences.
#pragma once

#include "tools/case/case_file.h"

namespace grpojit::reference {

// The loss, its metrics, the log-probs, the entropy and every gradient.
tools::Arrays loss(const tools::Case& source);

// The same, with the objective taken at `logprobs` instead of the exact ones, which it still
// returns. This checks an objective that amplifies the log-probs' rounding.
tools::Arrays loss_at(const tools::Case& source, const tools::Array& logprobs);

// The log-probs and the entropy; with grad_logprobs or grad_entropy among the inputs, every
// gradient too.
tools::Arrays logprobs(const tools::Case& source);

}  // namespace grpojit::reference
