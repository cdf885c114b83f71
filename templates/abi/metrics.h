// The metrics of a loss.
#pragma once

// Each has its constant, its name in `LossOutputs` and `grpojit_args`, and the setting or tensor
// without which it means nothing (or "").
#define GRPOJIT_METRICS(X)             \
  X(kKl, kl, "beta")                   \
  X(kMeanEntropy, mean_entropy, "")    \
  X(kClipRatio, clip_ratio, "")        \
  X(kClipRatioLow, clip_ratio_low, "") \
  X(kClipRatioHigh, clip_ratio_high, "")

namespace grpojit::abi::metric {

enum Id : int {
#define GRPOJIT_CONSTANT(id, name, needs) id,
  GRPOJIT_METRICS(GRPOJIT_CONSTANT)
#undef GRPOJIT_CONSTANT
      kCount
};

}  // namespace grpojit::abi::metric
