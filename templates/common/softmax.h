// The log-softmax and its gradient, in the base-2 form that every route uses.
#pragma once

#include "templates/abi/product.h"
#include "templates/common/portability.h"

namespace grpojit::kernel {

// 2^v is 0 well above this, so flooring v here keeps v 2^v finite for a logit of -inf.
inline constexpr float kExponentFloor = -200;

template <bool kSoftcap, typename Value>
GRPOJIT_INLINE Value capped(Value logit, const Transform& transform) {
  if constexpr (kSoftcap) return tanh(logit * transform.cap_scale);
  return logit;
}

template <bool kSoftcap, typename Value>
GRPOJIT_INLINE Value through_cap(Value gradient, Value capped_logit) {
  if constexpr (kSoftcap) return gradient * (1.0F - capped_logit * capped_logit);
  return gradient;
}

// With v = (y - maximum) k over a row, `sum` adds 2^v and `weighted` adds v 2^v.
GRPOJIT_INLINE RowStatistics finish_statistics(float maximum, float sum, float weighted,
                                               float target_logit, const Transform& transform) {
  const float log2_sum = log2(sum);
  const float log2_probability = fma(target_logit - maximum, transform.exponent, -log2_sum);
  return {smaller(log2_probability * kLn2, 0.0F), larger((log2_sum - weighted / sum) * kLn2, 0.0F),
          maximum, log2_sum};
}

// A power of two that brings a row's largest possible gradient to the upper part of fp16's range.
GRPOJIT_INLINE float gradient_scale(const Coefficients& coefficients, float slope) {
  const float bound = larger(abs(coefficients.logprob), abs(coefficients.entropy)) * slope;
  const float power_below = bit_cast<float>(bit_cast<u32>(bound) & 0x7f800000U);
  return larger(power_below * 0x1p-9F, 0x1p-100F);
}

GRPOJIT_INLINE RowGradient row_gradient(int target, const RowStatistics& row,
                                        const Coefficients& coefficients, float slope,
                                        bool normalised) {
  const float unit = normalised ? gradient_scale(coefficients, slope) : 1.0F;
  const float c = coefficients.logprob / unit * slope;
  const float g = coefficients.entropy / unit * slope;
  const float surprise = at_least(row.logprob, kExponentFloor) + row.entropy;
  const float at_target = -c * expm1(row.logprob) - g * exp(row.logprob) * surprise;
  return {target, at_target, -(c + g * row.entropy), -g * kLn2, row.anchor, row.log2_sum};
}

// The gradient of a column that is not the target.
template <typename Value>
GRPOJIT_INLINE Value column_gradient(Value log2_probability, const RowGradient& row) {
  const Value probability = fast_exp2(log2_probability);
  return probability * fma(at_least(log2_probability, kExponentFloor), row.linear, row.constant);
}

}  // namespace grpojit::kernel
