// Statistics, objective and gradient of each row, with one read and one write. Each block of a
// cluster sums its slice, and sends its spans' sums to all the others.
#pragma once

#include "templates/head/rows/cluster_rows.h"

namespace grpojit::kernel {

GRPOJIT_KERNEL(row_one_pass, RowArgs) {
  using Source = spec::CoefficientSource;
  constexpr bool kShared = spec::kCluster > 1;
  extern __shared__ __align__(128) char slice_buffer[];
  __shared__ u64 barriers[kPieces + 1];
  __shared__ SpanSums spans[kSpans];
  __shared__ float operands[Loss::kOperands];
  __shared__ Source::Inputs inputs;
  __shared__ RowGradient gradient;
  __shared__ bool has_gradient;

  if (threadIdx.x <= kPieces) {
    Barrier{shared_address(barriers + threadIdx.x)}.init(1);
    publish_barriers();
  }
  const SliceJob own = find_slice(args);
  const RowJob& job = own.job;
  const Slice slice{slice_buffer, barriers, own.begin, own.end,
                    spec::kAligned ? 0 : misalignment(job.logits)};
  team.sync();

  if (job.live()) {
    slice.start_loading(job.logits);
    const Barrier sums_arrived = slice.barrier(kPieces);
    if (kShared && threadIdx.x == 0) sums_arrived.arrive_expecting(sizeof(spans));
    team.sync();
    // No block may write to a neighbour that is not ready.
    if constexpr (kShared) cluster_arrive_relaxed();
    const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
    const bool finishes = threadIdx.x == spec::kThreads - kWarpSize;
    if (threadIdx.x == kWarpSize) prefetch_later_slice(args, own);
    if (warp == Team::kWarps - 1) {
      const int lane = lane_index();
      // Each round trip to L2 here delays this warp's spans, so all the loads go at once.
      const auto fetched = Source::fetch(args.batch, job.index, job.token);
      if (lane < Source::kOperands)
        operands[lane] = read_operand(args.loss.operands[lane], job.token);
      __syncwarp();
      if (finishes) inputs = Source::assemble(args.batch, args.loss, fetched, operands);
    }
    __syncwarp();
    if constexpr (kShared) cluster_wait();

#pragma unroll 1
    for (int span = own.begin / kSpanColumns + warp; span * kSpanColumns < own.end;
         span += Team::kWarps) {
      // A shifted load touches the column after its own.
      slice.wait_for(span * kSpanColumns, (span + 1) * kSpanColumns + (spec::kAligned ? 0 : 1));
      __syncwarp();
      const SpanSums sums =
          sum_span<true>(slice.row(), span, job.token.target, job.transform(args));
      share_with_cluster(&spans[span], sums, sums_arrived);
    }
    if constexpr (!kShared) team.sync();

    // Once all sums are here the cluster has read the whole row, so a gradient may overwrite it.
    if (warp == Team::kWarps - 1) {
      if constexpr (kShared) sums_arrived.wait(0);
      __syncwarp();
      const RowStatistics statistics = combine_spans(spans, job.token.target, job.transform(args));
      if (finishes) {
        const bool publish = own.begin == 0;
        if (publish) publish_statistics(args.batch, args.outputs, job.index, job.token, statistics);
        const Coefficients coefficients =
            Source::apply(args.batch, args.loss, job.index, inputs, statistics, publish);
        has_gradient = !coefficients.zero();
        gradient = row_gradient(job.token.target, statistics, coefficients, job.transform(args),
                                args.normalised);
      }
    }
    slice.wait_for(own.begin, own.end);
    team.sync();
  }

  if (!job.live() || !has_gradient) return write_zeros(job, own.begin, own.end);
  write_gradient_range<2, false>(slice.row(), job.gradient, own.begin, own.end, gradient,
                                 args.transform);
}

}  // namespace grpojit::kernel
