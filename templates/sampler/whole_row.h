// The statistics of a row that nothing cuts, with the bits that `logprobs` gives. A GPU sums the
// row's spans while it weighs the blocks, and after the draw only the target's span again.
#pragma once

#include "templates/sampler/slices.h"

namespace grpojit::kernel {

#ifdef __CUDA_ARCH__
static_assert(sizeof(SpanSums) == kSpanSumsBytes);

GRPOJIT_INLINE SpanSums* spans_of(const DrawArgs& args, const SampledRow& row) {
  return reinterpret_cast<SpanSums*>(args.room.spans) + i64{row.index} * kSpans;
}

// Weighs a step's blocks with the exponentials of its sums, so that no logit is read twice.
class StepWeigher {
 public:
  // Without `masses` it stores nothing.
  StepWeigher(BlockMass* masses, float exponent) : masses_(masses), exponent_(exponent) {
#pragma unroll
    for (float& maximum : maxima_) maximum = -kLargestFloat;
  }

  GRPOJIT_INLINE void see(int pack, float y, float power) {
    const int block = pack * kBlocks / kPacksPerLane;
    maxima_[block] = at_least(y, maxima_[block]);
    sums_[block] += power;
  }

  GRPOJIT_INLINE void finish(int first_column, float step_maximum) {
    const float maximum = of_own_block(maxima_, [](float a, float b) { return at_least(a, b); });
    const float sum = of_own_block(sums_, [](float a, float b) { return a + b; });
    // A block so far below the step's best has underflowed. It can never be drawn, but its ids are
    // still kept, so it gets the mass of its maximum alone.
    constexpr float kDeepest = 120;
    const float mass = sum * fast_exp2(smaller((step_maximum - maximum) * exponent_, kDeepest));
    const int block = first_column / kScoreBlockColumns + lane_index();
    if (masses_ != nullptr && lane_index() < kBlocks && block < kColumnBlocks)
      masses_[block] = {maximum, larger(mass, 1.0F)};
  }

 private:
  static constexpr int kBlocks = kStepColumns / kScoreBlockColumns;

  // Over the warp. Lane i gets block i modulo kBlocks.
  template <typename Combine>
  GRPOJIT_INLINE static float of_own_block(float (&values)[kBlocks], Combine combine) {
    float value = reduce_scatter(values, combine);
#pragma unroll
    for (int distance = kBlocks; distance < kWarpSize; distance *= 2)
      value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
    return value;
  }

  BlockMass* masses_;
  float exponent_;
  float maxima_[kBlocks];
  float sums_[kBlocks] = {};
};

// The spans' sums know nothing of a mask.
GRPOJIT_INLINE bool spans_weigh_blocks(const SampledRow& row) { return row.allowed == nullptr; }

GRPOJIT_INLINE void sum_spans_of_slice(const DrawArgs& args, const SampledRow& row) {
  const StepWeigher weigher(spans_weigh_blocks(row) ? row.masses : nullptr, row.transform.exponent);
  constexpr int kEach = ceil_div(kSpans, kSlices);
  const int first = slice_of(row.team) * kEach;
#pragma unroll 1
  for (int span = first + warp_index(); span < smaller(first + kEach, kSpans); span += kGroups) {
    const SpanSums sums = sum_span<false>(row.logits, span, kForeign, row.transform, weigher);
    if (lane_index() == 0) spans_of(args, row)[span] = sums;
  }
}

// Only the team's first group gets them.
GRPOJIT_INLINE RowStatistics whole_row_statistics(const DrawArgs& args, const SampledRow& row,
                                                  int target) {
  if (warp_index() != 0) return {};
  SpanSums* spans = spans_of(args, row);
  const SpanSums own = sum_span<false>(row.logits, target / kSpanColumns, target, row.transform);
  if (lane_index() == 0) spans[target / kSpanColumns] = own;
  __syncwarp();
  return combine_spans(spans, target, row.transform);
}
#else
GRPOJIT_INLINE bool spans_weigh_blocks(const SampledRow& /*row*/) { return false; }
GRPOJIT_INLINE void sum_spans_of_slice(const DrawArgs& /*args*/, const SampledRow& /*row*/) {}

GRPOJIT_INLINE RowStatistics whole_row_statistics(const DrawArgs& args, const SampledRow& row,
                                                  int target) {
  Token token = row.token;
  token.target = target;
  return sum_row({.transform = args.transform}, {.token = token, .logits = row.logits});
}
#endif

}  // namespace grpojit::kernel
