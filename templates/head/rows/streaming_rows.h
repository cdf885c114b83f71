// A block's loops over a row that stays in global memory. They run on any GPU.
#pragma once

#include "templates/head/rows/row_gradient.h"
#include "templates/head/rows/row_sums.h"

namespace grpojit::kernel {

GRPOJIT_INLINE RowStatistics sum_row(const RowArgs& args, const RowJob& job) {
  __shared__ SpanSums spans[kSpans];
#pragma unroll 1
  for (int span = warp_index(); span < kSpans; span += Team::kWarps) {
    const SpanSums sums = sum_span<false>(job.logits, span, job.token.target, job.transform(args));
    if (lane_index() == 0) spans[span] = sums;
  }
  __syncthreads();
  return combine_spans(spans, job.token.target, job.transform(args));
}

GRPOJIT_INLINE void write_gradient(const RowArgs& args, const RowJob& job,
                                   const RowStatistics& statistics,
                                   const Coefficients& coefficients, int begin, int end) {
  constexpr int kUnroll = 4;
  if (!coefficients.has_dense_part()) return write_zeros(job, begin, end);
  if constexpr (!spec::kAligned) {
    // Shifted loads leave registers for few packs, so L2 is asked for the block's later passes.
    const int pack = kUnroll * spec::kThreads + static_cast<int>(threadIdx.x) * kLinePacks;
    if (begin + pack * kPack < end) prefetch_to_l2(job.logits + begin + pack * kPack);
  }
  const RowGradient row = row_gradient(job.token.target - args.first_column, statistics,
                                       coefficients, job.transform(args), args.normalised);
  write_gradient_range<kUnroll, (sizeof(Gradient) < sizeof(Logit))>(job.logits, job.gradient, begin,
                                                                    end, row, args.transform);
}

}  // namespace grpojit::kernel
