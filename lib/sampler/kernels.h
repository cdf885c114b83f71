// The sampler's kernels, each as a constant that knows its family and the type of its arguments.
#pragma once

#include "lib/op/kernel_table.h"
#include "templates/sampler/args.h"

#define GRPOJIT_SAMPLER_KERNELS(X)                                    \
  X(kStageHead, stage_head, kSamplerMasses, DrawArgs)                 \
  X(kWeighBlocks, weigh_blocks, kSamplerMasses, DrawArgs)             \
  X(kPlanSweeps, plan_sweeps, kSamplerSweeps, DrawArgs)               \
  X(kSweepHistogram, sweep_histogram, kSamplerSweeps, DrawArgs)       \
  X(kSweepSums, sweep_sums, kSamplerSweeps, DrawArgs)                 \
  X(kDrawTokens, draw_tokens, kSampler, DrawArgs)                     \
  X(kDotSupports, dot_supports, kSampledSupports, DrawArgs)           \
  X(kScoreByDots, score_by_dots, kSampledSupports, DrawArgs)          \
  X(kSamplerLogits, sampler_logits_gemm, kSamplerLogits, ProductArgs) \
  X(kScoreBySums, score_by_sums, kSamplerScores, ScoreDrawArgs)

namespace grpojit::sampler {

namespace family {
extern const op::FamilyInfo kSamplerMasses, kSamplerSweeps, kSampler, kSampledSupports,
    kSamplerLogits, kSamplerScores;
}

namespace kernels {
GRPOJIT_KERNEL_TABLE(GRPOJIT_SAMPLER_KERNELS)
}

}  // namespace grpojit::sampler
