// The divergences' kernels, each as a constant that knows its family and the type of its arguments.
#pragma once

#include "lib/op/kernel_table.h"
#include "templates/distill/args.h"

#define GRPOJIT_DISTILL_KERNELS(X)                                       \
  X(kDivergenceRows, divergence_rows, kDivergence, DivergenceArgs)       \
  X(kApplyCoefficients, apply_coefficients, kDivergence, DivergenceArgs) \
  X(kFindCommonScale, find_common_scale, kDivergence, DivergenceArgs)    \
  X(kAddWeightTerms, add_weight_terms, kDivergence, WeightSumArgs)       \
  X(kWeighTokens, weigh_tokens, kDivergence, DivergenceTokenArgs)        \
  X(kPublishDivergences, publish_divergences, kDivergence, DivergenceTokenArgs)

namespace grpojit::distill {

namespace family {
extern const op::FamilyInfo kDivergence;
}

namespace kernels {
GRPOJIT_KERNEL_TABLE(GRPOJIT_DISTILL_KERNELS)
}

// All that any call launches. Nothing of a call is compiled into them.
std::vector<op::Family> families();

}  // namespace grpojit::distill
