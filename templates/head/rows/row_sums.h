// Sums a row, less its target, in a fixed order: lanes within a step, steps within a span, then the
// spans. Which warp or block takes a span, and where the row lies in memory, never changes a bit.
#pragma once

#include "templates/device/cuda/team.h"
#include "templates/head/rows/packs.h"

namespace grpojit::kernel {

inline constexpr i64 kRowBytes = i64{spec::kVocab} * sizeof(Logit);
inline constexpr int kSpans = span_count(kRowBytes);
inline constexpr int kStepColumns = kStepBytes / sizeof(Logit);
inline constexpr int kSpanColumns = steps_per_span(kRowBytes) * kStepColumns;

struct alignas(16) SpanSums {
  PartialSums others;
  float target_logit;  // Only of the span that holds it.
};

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

GRPOJIT_INLINE bool step_holds(int first, int column) {
  return static_cast<u32>(column - first) < kStepColumns;
}

// Stops the compiler from moving work on `value` out of a rare branch, where it would hold
// registers throughout the loop around it.
GRPOJIT_INLINE void keep_in_branch(int& value) { asm volatile("" : "+r"(value)); }

// Makes the target read as -inf, if it is in the step that starts at column `first`.
GRPOJIT_INLINE void drop_target(Pack (&packs)[kPacksPerLane], int first, int target) {
  // One step of a row holds the target, so the whole warp nearly always skips this.
  if (__builtin_expect(!step_holds(first, target), 1)) return;
  keep_in_branch(target);
  constexpr int kPerWord = kPack / 4;
  const int word = (target - first) / kPerWord - lane_index() * 4;
  const u32 bits = kPerWord == 1 ? ~0U : 0xffffU << (target % 2 * 16);
#pragma unroll
  for (int i = 0; i < kPacksPerLane; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (word == i * kWarpSize * 4 + j)
        packs[i].words[j] = (packs[i].words[j] & ~bits) | (minus_infinity_word(Logit{}) & bits);
    }
  }
}

// Each step gives a copy of its observer the capped logits and their exponentials.
struct NoObserver {
  void see(int /*pack*/, float /*y*/, float /*power*/) {}
  void finish(int /*first_column*/, float /*maximum*/) {}
};

template <bool kOverread, typename Observer>
GRPOJIT_INLINE PartialSums sum_step(const Logit* row, int first, int target,
                                    const Transform& transform, Observer observer) {
  Pack packs[kPacksPerLane];
  load_step<kOverread>(row, first, packs);
  drop_target(packs, first, target);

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
  maximum = warp_max(maximum);
  if constexpr (spec::kSoftcap)
    maximum = at_least(capped<true>(maximum, transform), -kLargestFloat);

  float sums[2] = {};
  float weighted[2] = {};
#pragma unroll
  for (int i = 0; i < kPacksPerLane; ++i) {
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      const float y = capped<spec::kSoftcap>(element_of(packs[i], j, Logit{}), transform);
      // Subtracting first stays exact for the huge values that callers mask logits with.
      const float exponent = (y - maximum) * transform.exponent;
      const float power = fast_exp2(exponent);
      sums[j % 2] += power;
      weighted[j % 2] = fma(power, at_least(exponent, kExponentFloor), weighted[j % 2]);
      observer.see(i, y, power);
    }
  }
  observer.finish(first, maximum);
  return {maximum, warp_sum(sums[0] + sums[1]), warp_sum(weighted[0] + weighted[1])};
}

// Called by a warp. `row[c]` must be column c throughout the span.
template <bool kOverread, typename Observer = NoObserver>
GRPOJIT_INLINE SpanSums sum_span(const Logit* row, int span, int target, const Transform& transform,
                                 Observer observer = {}) {
  const int begin = span * kSpanColumns;
  PartialSums total;
  if constexpr (kSpanColumns == kStepColumns) {
    total = sum_step<kOverread>(row, begin, target, transform, observer);
  } else {
    const int end = smaller(begin + kSpanColumns, spec::kVocab);
#pragma unroll 1
    for (int first = begin; first < end; first += kStepColumns) {
      const PartialSums step = sum_step<kOverread>(row, first, target, transform, observer);
      PartialSums merged{at_least(total.maximum, step.maximum)};
      absorb(merged, total, transform.exponent);
      absorb(merged, step, transform.exponent);
      total = merged;
    }
  }
  if (static_cast<u32>(target - begin) >= kSpanColumns) return {total};
  keep_in_branch(target);
  return {total, to_float(row[target])};
}

// Called by a warp.
GRPOJIT_INLINE RowStatistics combine_spans(const SpanSums* spans, int target,
                                           const Transform& transform) {
  const float target_logit =
      target == kForeign
          ? -infinity()
          : capped<spec::kSoftcap>(spans[target / kSpanColumns].target_logit, transform);
  PartialSums total;
#pragma unroll 1
  for (int span = lane_index(); span < kSpans; span += kWarpSize) {
    total.maximum = at_least(total.maximum, spans[span].others.maximum);
  }
  total.maximum = warp_max(total.maximum);
#pragma unroll 1
  for (int span = lane_index(); span < kSpans; span += kWarpSize) {
    absorb(total, spans[span].others, transform.exponent);
  }
  return finish_statistics({total.maximum, warp_sum(total.sum), warp_sum(total.weighted)},
                           target_logit, transform);
}

}  // namespace grpojit::kernel
