// One column's share of each divergence, and of its gradient. Logarithms are in bits, and all is in
// fp32: the two sides' probabilities are never rounded before they are subtracted.
#pragma once

#include "templates/device/portability.h"
#include "templates/distill/args.h"

namespace grpojit::kernel {

// A column that has no probability adds nothing, whatever its ratio.
GRPOJIT_INLINE float weigh(float probability, float log_ratio) {
  return probability == 0 ? 0.0F : probability * log_ratio;
}

// Near 0 the sum would round away the digits of x, so Taylor's series takes over.
GRPOJIT_INLINE float log2_of_one_plus(float x) {
  float series = 1 / (5 * kLn2);
  series = fma(series, x, -1 / (4 * kLn2));
  series = fma(series, x, 1 / (3 * kLn2));
  series = fma(series, x, -1 / (2 * kLn2));
  series = fma(series, x, 1 / kLn2);
  const float far = fast_log2(1 + x);
  return abs(x) < 0x1p-4F ? series * x : far;
}

struct LogRatios {
  float of[kSides];
};

// log2 of each side's probability over the mixture's. The mixture is measured from the side with
// the larger share, so that nothing cancels however small the other's share is.
GRPOJIT_INLINE LogRatios over_mixture(const Divergence& divergence, float student, float teacher) {
  // Further apart, the less likely side is below the other's rounding at any share. The limit also
  // takes the NaN of two impossible ids.
  constexpr float kFarApart = 48;
  const bool student_leads = divergence.shares[kStudent] >= divergence.shares[kTeacher];
  const float minor_share = smaller(divergence.shares[kStudent], divergence.shares[kTeacher]);
  const float sign = student_leads ? 1.0F : -1.0F;
  const float gap = -at_least(-at_least((teacher - student) * sign, -kFarApart), -kFarApart);
  const float mixture = log2_of_one_plus(fma(fast_exp2(gap), minor_share, -minor_share));
  const float minor_is_student = student_leads ? 0.0F : 1.0F;
  return {{fma(gap, minor_is_student, -mixture), fma(gap, 1 - minor_is_student, -mixture)}};
}

// `student` and `teacher` are the column's log-probs.
template <DivergenceKind kKind>
GRPOJIT_INLINE void add_column(const Divergence& divergence, float student, float teacher,
                               CentreKls& kls) {
  if constexpr (kKind == DivergenceKind::kForwardKl) {
    kls.of[kTeacher] += weigh(fast_exp2(teacher), teacher - student);
  } else if constexpr (kKind == DivergenceKind::kReverseKl) {
    kls.of[kStudent] += weigh(fast_exp2(student), student - teacher);
  } else {
    const LogRatios ratios = over_mixture(divergence, student, teacher);
    kls.of[kStudent] = fma(fast_exp2(student), ratios.of[kStudent], kls.of[kStudent]);
    kls.of[kTeacher] = fma(fast_exp2(teacher), ratios.of[kTeacher], kls.of[kTeacher]);
  }
}

// The divergence's derivative by the student's logit, but for `gradient_factor`.
template <DivergenceKind kKind>
GRPOJIT_INLINE float divergence_slope(const Divergence& divergence, const CentreKls& kls,
                                      float student, float teacher, float student_probability) {
  if constexpr (kKind == DivergenceKind::kForwardKl) {
    return student_probability - fast_exp2(teacher);
  } else if constexpr (kKind == DivergenceKind::kReverseKl) {
    return weigh(student_probability, student - teacher - kls.of[kStudent]);
  } else {
    // The second term passes on a NaN of the teacher's.
    const float mean = kls.of[kStudent] + 0 * kls.of[kTeacher];
    return student_probability * (over_mixture(divergence, student, teacher).of[kStudent] - mean);
  }
}

GRPOJIT_INLINE float gradient_factor(const Divergence& divergence) {
  return divergence.kind == DivergenceKind::kForwardKl ? 1.0F : kLn2 * divergence.shares[kStudent];
}

// Rounding alone can make the sum negative.
GRPOJIT_INLINE float divergence_of(const Divergence& divergence, const CentreKls& kls) {
  const float bits = divergence.shares[kStudent] * kls.of[kStudent] +
                     divergence.shares[kTeacher] * kls.of[kTeacher];
  return larger(bits * kLn2, 0.0F);
}

// A power of two that brings a row's largest possible gradient to the upper part of fp16's range.
// The coefficients include the transform's slope.
GRPOJIT_INLINE float gradient_unit(const CentreKls& kls, float of_divergence, float of_logprob) {
  // The negative terms of a KL add up to less than 1, so no term is more than 1 above the sum.
  const float bound = weigh(abs(of_divergence), fma(kls.of[kStudent], 2, 1)) + abs(of_logprob);
  // A row that is not finite must not take the others' range, when they share a factor.
  if (!(bound < infinity())) return 0x1p-100F;
  return larger(bit_cast<float>(bit_cast<u32>(bound) & 0x7f800000U) * 0x1p-13F, 0x1p-100F);
}

}  // namespace grpojit::kernel
