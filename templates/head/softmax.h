// The log-softmax and its gradient, in the base-2 form that every route uses.
#pragma once

#include "templates/device/portability.h"
#include "templates/head/abi/product.h"

namespace grpojit::kernel {

// 2^v is 0 well above this, so flooring v here keeps v 2^v finite for a logit of -inf.
inline constexpr float kExponentFloor = -200;

// Stands for -inf in the fused GEMMs: its exponential is 0, and 0 times it is not NaN.
inline constexpr float kImpossible = -1e30F;

// Callers ban an id with -inf or a dtype's lowest value, and the cap must not bring it back. No
// model's own logit is both this low and so far past the cap.
inline constexpr float kBannedLogit = -0x1p15F;
inline constexpr float kBannedCaps = -20;

template <bool kSoftcap, typename Value>
GRPOJIT_INLINE Value capped(Value logit, const Transform& transform) {
  if constexpr (kSoftcap) {
    const Value caps = logit * transform.cap_scale;
    const Value bounded = tanh(caps);
    return logit < kBannedLogit && caps < kBannedCaps ? Value(-infinity()) : bounded;
  }
  return logit;
}

// The floor keeps a banned id's gradient at 0.
template <bool kSoftcap, typename Value>
GRPOJIT_INLINE Value through_cap(Value gradient, Value capped_logit) {
  if constexpr (kSoftcap) return gradient * at_least(1.0F - capped_logit * capped_logit, Value(0));
  return gradient;
}

// Every route sums a row without its target. Under a confident policy the other columns add up to
// less than the rounding of the target's term, and they are all that 1 - p is made of.
//
// With v the base-2 exponent of a column, measured from `anchor`, `sum` adds 2^v and `weighted`
// adds v 2^v over those other columns.
GRPOJIT_INLINE RowStatistics add_target(float anchor, float sum, float weighted, float target_v) {
  const float target_power = fast_exp2(target_v);
  const float total = target_power + sum;
  const float per_total = 1 / total;
  float logprob = 0;
  float log2_total = 0;
  if (sum < target_power) {
    logprob = log1p(0.0F - sum * per_total);
    log2_total = fma(logprob, -1 / kLn2, target_v);
  } else {
    log2_total = log2(total);
    logprob = (target_v - log2_total) * kLn2;
  }
  const float surprise =
      fma(sum, log2_total, -weighted) * kLn2 - target_power * at_least(logprob, kExponentFloor);
  return {logprob, larger(surprise * per_total, 0.0F), anchor, log2_total};
}

// Over some columns of a row, less its target, with y a capped logit and v = (y - maximum) k.
struct PartialSums {
  float maximum = -kLargestFloat;
  float sum = 0;       // Of 2^v.
  float weighted = 0;  // Of v 2^v.
};

// `total` has a maximum no lower than that of `part`.
GRPOJIT_INLINE void absorb(PartialSums& total, const PartialSums& part, float exponent) {
  const float drop = at_least((part.maximum - total.maximum) * exponent, kExponentFloor);
  const float factor = fast_exp2(drop);
  total.sum = fma(factor, part.sum, total.sum);
  total.weighted = fma(factor, fma(drop, part.sum, part.weighted), total.weighted);
}

// `target_logit` is capped, and is -inf if the target is in another shard.
GRPOJIT_INLINE RowStatistics finish_statistics(const PartialSums& others, float target_logit,
                                               const Transform& transform) {
  PartialSums row{at_least(target_logit, others.maximum)};
  absorb(row, others, transform.exponent);
  return add_target(row.maximum, row.sum, row.weighted,
                    (target_logit - row.maximum) * transform.exponent);
}

// A power of two that brings a row's largest possible gradient to the upper part of fp16's range.
GRPOJIT_INLINE float gradient_scale(const RowStatistics& row, const Coefficients& coefficients,
                                    float slope) {
  // No column of the log-prob's gradient passes 1 - p, and none of the entropy's passes the
  // entropy.
  const float doubt = smaller(at_least(-row.logprob, 0x1p-60F), 1.0F);
  const float dense = larger(abs(coefficients.logprob) * doubt,
                             abs(coefficients.entropy) * at_least(row.entropy, doubt));
  const float bound = larger(dense, coefficients.entries) * slope;
  const float power_below = bit_cast<float>(bit_cast<u32>(bound) & 0x7f800000U);
  return larger(power_below * 0x1p-9F, 0x1p-100F);
}

GRPOJIT_INLINE RowGradient row_gradient(int target, const RowStatistics& row,
                                        const Coefficients& coefficients,
                                        const Transform& transform, bool normalised) {
  const float slope = transform.slope;
  float c = coefficients.logprob;
  float g = coefficients.entropy;
  // In a one-pass kernel a whole cluster waits for this, so the rare parts are branches.
  if (normalised) {
    const float unit = gradient_scale(row, coefficients, slope);
    c /= unit;
    g /= unit;
  }
  c *= slope;
  g *= slope;
  float at_target = -c * expm1(row.logprob);
  if (g != 0)
    at_target -= g * exp(row.logprob) * (at_least(row.logprob, kExponentFloor) + row.entropy);
  return {target,     at_target,    -(c + g * row.entropy), -g * kLn2,
          row.anchor, row.log2_sum, transform.exponent};
}

// The gradient of a column that is not the target.
template <typename Value>
GRPOJIT_INLINE Value column_gradient(Value log2_probability, const RowGradient& row) {
  const Value probability = fast_exp2(log2_probability);
  return probability * fma(at_least(log2_probability, kExponentFloor), row.linear, row.constant);
}

}  // namespace grpojit::kernel
