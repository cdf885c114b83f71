// Sums over a support whose bits do not depend on the order of its ids, or on the team's size.
// `for_each(visit)` gives each capped logit to one thread of the team.
#pragma once

#include "templates/device/team.h"
#include "templates/head/softmax.h"

namespace grpojit::kernel {

// Rounds a term of at most 1 to a multiple of 2^-32. Such terms add up exactly in a double, so
// their sum has the same bits in any order, whatever other entries lie between them.
GRPOJIT_INLINE double exactly_addable(float term) {
  constexpr double kShift = 0x1.8p20;
  return (term + kShift) - kShift;
}

template <typename ForEach>
GRPOJIT_INLINE float highest_of(Team team, ForEach for_each) {
  float maximum = -kLargestFloat;
  for_each([&](float y) { maximum = at_least(y, maximum); });
  return team.reduce(maximum, [](float a, float b) { return at_least(a, b); });
}

// A thread's part of `PartialSums`.
struct ExactSums {
  double sum = 0;
  double weighted = 0;

  GRPOJIT_INLINE void add(float exponent) {
    const float power = fast_exp2(exponent);
    sum += exactly_addable(power);
    weighted += exactly_addable(power * at_least(exponent, kExponentFloor));
  }
};

template <typename ForEach>
GRPOJIT_INLINE PartialSums sum_exactly(Team team, float maximum, const Transform& transform,
                                       ForEach for_each) {
  ExactSums own;
  for_each([&](float y) { own.add((y - maximum) * transform.exponent); });
  return {maximum, static_cast<float>(team.sum(own.sum)),
          static_cast<float>(team.sum(own.weighted))};
}

}  // namespace grpojit::kernel
