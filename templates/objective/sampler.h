// Corrects for a sampler, such as vLLM, whose probabilities differ from those of the old policy.
#pragma once

#include "templates/objective/args.h"
#include "templates/objective/dual.h"

namespace grpojit::kernel {

struct SamplerRatio {
  float value = 1;  // After truncation or masking.
  bool cut = false;

  // Without a correction the ratio only feeds the metrics.
  float weight(const Settings& settings) const {
    return settings.sampler_correction == SamplerCorrection::kNone ? 1.0F : value;
  }
};

// `log_ratio` is old - sampling, of a token or over its sequence.
inline SamplerRatio sampler_ratio(float log_ratio, const Settings& settings) {
  const float ratio = exp(log_ratio);
  const bool low = ratio < settings.sampler_ratio_min;
  const bool high = ratio > settings.sampler_ratio_max;
  if (settings.sampler_correction == SamplerCorrection::kNone || !(low || high)) return {ratio};
  if (settings.sampler_correction == SamplerCorrection::kMask) return {0, true};
  return {low ? settings.sampler_ratio_min : settings.sampler_ratio_max, true};
}

}  // namespace grpojit::kernel
