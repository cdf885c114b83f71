// The metrics of a loss.
#pragma once

// Each has its constant, its name in `LossOutputs` and `grpojit_args`, and the setting or tensor
// without which it means nothing (or "").
#define GRPOJIT_METRICS(X)                                              \
  X(kKl, kl, "beta")                                                    \
  X(kMeanEntropy, mean_entropy, "")                                     \
  X(kClipRatio, clip_ratio, "")                                         \
  X(kClipRatioLow, clip_ratio_low, "")                                  \
  X(kClipRatioHigh, clip_ratio_high, "")                                \
  X(kApproxKl, approx_kl, "old_logprobs")                               \
  X(kSamplerKl, sampler_kl, "sampling_logprobs")                        \
  X(kLeastSamplerRatio, least_sampler_ratio, "sampling_logprobs")       \
  X(kMeanSamplerRatio, mean_sampler_ratio, "sampling_logprobs")         \
  X(kGreatestSamplerRatio, greatest_sampler_ratio, "sampling_logprobs") \
  X(kSamplerCutRatio, sampler_cut_ratio, "sampling_logprobs")

namespace grpojit::abi::metric {

enum Id : int {
#define GRPOJIT_CONSTANT(id, name, needs) id,
  GRPOJIT_METRICS(GRPOJIT_CONSTANT)
#undef GRPOJIT_CONSTANT
      kCount
};

}  // namespace grpojit::abi::metric
