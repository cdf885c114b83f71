// The CPU's loops over a row of logits.
#pragma once

#include "templates/device/host/lanes.h"
// The order matters: softmax.h must see the vector overloads.
#include "templates/device/team.h"
#include "templates/head/rows/row_job.h"

namespace grpojit::kernel {

inline RowStatistics sum_row(const RowArgs& args, const RowJob& job) {
  const int target = job.token.target;
  const Transform transform = job.transform(args);
  const auto load_capped = [&](int column, int count) {
    return capped<spec::kSoftcap>(load_lanes(job.logits + column, count), transform);
  };
  // The target, and lanes past the row's end, read as -inf.
  const auto load = [&](int column, int count) {
    const auto counted = lane_numbers() < count && lane_numbers() != target - column;
    return counted ? load_capped(column, count) : Lanes(-infinity());
  };
  Lanes maxima = -kLargestFloat;
  for_each_lanes(0, spec::kVocab,
                 [&](int column, int count) { maxima = at_least(load(column, count), maxima); });
  const float maximum = __builtin_reduce_max(maxima);

  // Short float sums feed a double, or a peak would swallow the many small terms after it.
  constexpr int kSpan = 16 * kLanes;
  Vector<double> sums = 0;
  Vector<double> weighted_sums = 0;
  for (int begin = 0; begin < spec::kVocab; begin += kSpan) {
    Lanes sum = 0;
    Lanes weighted = 0;
    for_each_lanes(begin, smaller(begin + kSpan, spec::kVocab), [&](int column, int count) {
      const Lanes exponent = (load(column, count) - maximum) * transform.exponent;
      const Lanes power = fast_exp2(exponent);
      sum += power;
      weighted = fma(power, at_least(exponent, kExponentFloor), weighted);
    });
    sums += __builtin_convertvector(sum, Vector<double>);
    weighted_sums += __builtin_convertvector(weighted, Vector<double>);
  }
  double sum = 0;
  double weighted = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    sum += sums[lane];
    weighted += weighted_sums[lane];
  }
  return finish_statistics({maximum, static_cast<float>(sum), static_cast<float>(weighted)},
                           target == kForeign ? -infinity() : load_capped(target, 1)[0], transform);
}

inline void write_gradient(const RowArgs& args, const RowJob& job, const RowStatistics& statistics,
                           const Coefficients& coefficients, int begin, int end) {
  if (!coefficients.has_dense_part()) {
    if (job.needs_zeros)
      __builtin_memset(job.gradient + begin, 0, (end - begin) * sizeof(Gradient));
    return;
  }
  const Transform transform = job.transform(args);
  const RowGradient row = row_gradient(job.token.target - args.first_column, statistics,
                                       coefficients, transform, args.normalised);
  for_each_lanes(begin, end, [&](int column, int count) {
    const Lanes y = capped<spec::kSoftcap>(load_lanes(job.logits + column, count), transform);
    const Lanes others =
        column_gradient(fma(y - row.anchor, transform.exponent, -row.log2_sum), row);
    const Lanes gradient = lane_numbers() == row.target - column ? Lanes(row.at_target) : others;
    store_lanes(job.gradient + column, count, through_cap<spec::kSoftcap>(gradient, y));
  });
}

}  // namespace grpojit::kernel
