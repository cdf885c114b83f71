// Sums a row in a fixed order: lanes within a step, steps within a span, then the spans. Which
// warp or block takes a span, and where the row lies in memory, never changes a bit.
#pragma once

#include "templates/cuda/packs.h"
#include "templates/cuda/team.h"

namespace grpojit::kernel {

inline constexpr i64 kRowBytes = i64{spec::kVocab} * sizeof(Logit);
inline constexpr int kSpans = span_count(kRowBytes);
inline constexpr int kStepColumns = kStepBytes / sizeof(Logit);
inline constexpr int kSpanColumns = steps_per_span(kRowBytes) * kStepColumns;

// With v = (y - maximum) k: the sums of 2^v and of v 2^v.
struct alignas(16) SpanSums {
  float maximum;
  float sum;
  float weighted;
  float target_logit;  // Only of the span that holds it, and only in a cluster.
};

// `total` has a maximum no lower than that of `part`.
GRPOJIT_INLINE void absorb(SpanSums& total, const SpanSums& part, float exponent) {
  const float drop = at_least((part.maximum - total.maximum) * exponent, kExponentFloor);
  const float factor = fast_exp2(drop);
  total.sum = fma(factor, part.sum, total.sum);
  total.weighted = fma(factor, fma(drop, part.sum, part.weighted), total.weighted);
}

// Columns past the row's end read as -inf. Unless kOverread, no byte outside the row is touched.
template <bool kOverread>
GRPOJIT_INLINE void load_step(const Logit* row, int first, Pack (&packs)[kPacksPerLane]) {
  constexpr bool kShifted = !spec::kAligned;
  constexpr int kStride = kWarpSize * kPack;
  // The packs in [kBegin, kEnd) can be loaded whole. That leaves at most one before and two after.
  constexpr int kBegin = kShifted && !kOverread ? kPack : 0;
  constexpr int kEnd = spec::kVocab < kBegin ? 0 : (spec::kVocab - kBegin) / kPack * kPack;
  const int column = first + lane_index() * kPack;
  const bool interior = first >= kBegin && first + kStepColumns <= kEnd;
  if (interior || kOverread) {
    load_packs<kShifted>(row + column, [](int i) { return i * kStride; }, packs);
    if (interior) return;
  } else if constexpr (kBegin < kEnd) {
    load_packs<kShifted>(
        row, [&](int i) { return smaller(larger(column + i * kStride, kBegin), kEnd - kPack); },
        packs);
  }
#pragma unroll
  for (int i = 0; i < kPacksPerLane; ++i) {
    const int at = column + i * kStride;
    const auto holds = [&](int edge) { return i == edge / kStride % kPacksPerLane; };
    const bool at_end = kEnd < spec::kVocab && (holds(kEnd) || holds(spec::kVocab - 1));
    if (at >= spec::kVocab) {
      packs[i] = load_partial_pack(row, 0);
    } else if ((holds(0) && at < kBegin) || (at_end && at >= kEnd)) {
      packs[i] = load_partial_pack(row + at, spec::kVocab - at);
    }
  }
}

template <bool kOverread>
GRPOJIT_INLINE SpanSums sum_step(const Logit* row, int first, const Transform& transform) {
  Pack packs[kPacksPerLane];
  load_step<kOverread>(row, first, packs);

  Pack maxima = packs[0];
#pragma unroll
  for (int i = 1; i < kPacksPerLane; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j)
      maxima.words[j] = word_max(maxima.words[j], packs[i].words[j], Logit{});
  }
  float maximum = -kLargestFloat;
#pragma unroll
  for (int j = 0; j < kPack; ++j) maximum = at_least(maximum, element_of(maxima, j, Logit{}));
  maximum = capped<spec::kSoftcap>(warp_max(maximum), transform);

  float sums[2] = {};
  float weighted[2] = {};
#pragma unroll
  for (int i = 0; i < kPacksPerLane; ++i) {
    const int left = spec::kVocab - first - (i * kWarpSize + lane_index()) * kPack;
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      float y = capped<spec::kSoftcap>(element_of(packs[i], j, Logit{}), transform);
      // The cap has made the padding finite.
      if (spec::kSoftcap && j >= left) y = -infinity();
      // Subtracting first stays exact for the huge values that callers mask logits with.
      const float exponent = (y - maximum) * transform.exponent;
      const float power = fast_exp2(exponent);
      sums[j % 2] += power;
      weighted[j % 2] = fma(power, at_least(exponent, kExponentFloor), weighted[j % 2]);
    }
  }
  return {maximum, warp_sum(sums[0] + sums[1]), warp_sum(weighted[0] + weighted[1])};
}

// Called by a warp. `row[c]` must be column c throughout the span.
template <bool kOverread>
GRPOJIT_INLINE SpanSums sum_span(const Logit* row, int span, const Transform& transform) {
  const int begin = span * kSpanColumns;
  if constexpr (kSpanColumns == kStepColumns) return sum_step<kOverread>(row, begin, transform);
  SpanSums total{-kLargestFloat, 0, 0};
  const int end = smaller(begin + kSpanColumns, spec::kVocab);
#pragma unroll 1
  for (int first = begin; first < end; first += kStepColumns) {
    const SpanSums step = sum_step<kOverread>(row, first, transform);
    SpanSums merged{at_least(total.maximum, step.maximum), 0, 0};
    absorb(merged, total, transform.exponent);
    absorb(merged, step, transform.exponent);
    total = merged;
  }
  return total;
}

// Called by a warp.
GRPOJIT_INLINE RowStatistics combine_spans(const SpanSums* spans, float target_logit,
                                           const Transform& transform) {
  SpanSums total{-kLargestFloat, 0, 0};
#pragma unroll 1
  for (int span = lane_index(); span < kSpans; span += kWarpSize) {
    total.maximum = at_least(total.maximum, spans[span].maximum);
  }
  total.maximum = warp_max(total.maximum);
#pragma unroll 1
  for (int span = lane_index(); span < kSpans; span += kWarpSize) {
    absorb(total, spans[span], transform.exponent);
  }
  return finish_statistics(total.maximum, warp_sum(total.sum), warp_sum(total.weighted),
                           capped<spec::kSoftcap>(target_logit, transform), transform);
}

}  // namespace grpojit::kernel
