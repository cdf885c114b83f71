// The statistics of a row that nothing cuts, with the bits that `logprobs` gives. A GPU sums the
// row's spans while it weighs the blocks, and after the draw only the target's span again.
#pragma once

#include "templates/common/sampler/slices.h"

namespace grpojit::kernel {

#ifdef __CUDA_ARCH__
static_assert(sizeof(SpanSums) == kSpanSumsBytes);

GRPOJIT_INLINE SpanSums* spans_of(const DrawArgs& args, const SampledRow& row) {
  return reinterpret_cast<SpanSums*>(args.room.spans) + i64{row.index} * kSpans;
}

GRPOJIT_INLINE void sum_spans_of_slice(const DrawArgs& args, const SampledRow& row) {
  constexpr int kEach = ceil_div(kSpans, kSlices);
  const int first = slice_of(row.team) * kEach;
#pragma unroll 1
  for (int span = first + warp_index(); span < smaller(first + kEach, kSpans); span += kGroups) {
    const SpanSums sums = sum_span<false>(row.logits, span, kForeign, row.transform);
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
GRPOJIT_INLINE void sum_spans_of_slice(const DrawArgs& /*args*/, const SampledRow& /*row*/) {}

GRPOJIT_INLINE RowStatistics whole_row_statistics(const DrawArgs& args, const SampledRow& row,
                                                  int target) {
  Token token = row.token;
  token.target = target;
  return sum_row({.transform = args.transform}, {.token = token, .logits = row.logits});
}
#endif

}  // namespace grpojit::kernel
