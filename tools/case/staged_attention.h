// Attention's inputs on a device, as the arguments of its three operations.
#pragma once

#include "tools/case/staged_case.h"

namespace grpojit::tools {

struct StagedAttention {
  // `inputs` are named like the arguments' fields. No tensor of `settings` is read.
  StagedAttention(const Arrays& inputs, const Attention& settings, Stage& stage);

  IndexTreeArgs index;
  TreeAttentionArgs forward;
  TreeAttentionBackwardArgs backward;
};

// The output, the log-sum-exp and every gradient.
absl::StatusOr<Arrays> run_attention(Engine& engine, const Arrays& inputs,
                                     const Attention& settings, const PlanOptions& options,
                                     Stage& stage);

}  // namespace grpojit::tools
