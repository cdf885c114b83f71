// Statistics, objective and gradient of a row with one read and one write. Each block of a
// cluster keeps a slice of the row in shared memory, and sends its spans' sums to all the others.
#pragma once

#include "templates/cuda/async.h"
#include "templates/cuda/row_gradient.h"
#include "templates/cuda/row_sums.h"

namespace grpojit::kernel {

inline constexpr int kSpansPerSlice = ceil_div(kSpans, spec::kCluster);
// A slice arrives in pieces, so that summing starts before all of it is there.
inline constexpr int kPieceBytes = 16384;
inline constexpr int kPieces =
    ceil_div(static_cast<int>(slice_bytes(kRowBytes, spec::kCluster)) + (spec::kAligned ? 0 : kPackBytes), kPieceBytes);

// The columns [begin, end) of a row, at the same offset within 16 bytes as in global memory.
struct Slice {
  char* buffer;
  u64* barriers;
  int begin;
  int end;
  int shift;

  int byte_of(int column) const { return shift + (column - begin) * static_cast<int>(sizeof(Logit)); }
  Logit* row() const { return reinterpret_cast<Logit*>(buffer + shift) - begin; }
  Barrier barrier(int piece) const { return {shared_address(barriers + piece)}; }

  // The block must synchronise before it waits for the slice.
  void start_loading(const Logit* source) const {
    constexpr int kElement = sizeof(Logit);
    const int body_begin = smaller(begin + (kPackBytes - shift) % kPackBytes / kElement, end);
    const int body_end = body_begin + (end - body_begin) / kPack * kPack;
    if (threadIdx.x == 0) {
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) barrier(piece).init(1);
      publish_barriers();
      const char* image = reinterpret_cast<const char*>(source + begin) - shift;
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const int from = larger(piece * kPieceBytes, byte_of(body_begin));
        const int bytes = larger(smaller((piece + 1) * kPieceBytes, byte_of(body_end)) - from, 0);
        barrier(piece).arrive_expecting(bytes);
        if (bytes > 0) bulk_load(shared_address(buffer + from), image + from, bytes, barrier(piece));
      }
    }
    const int peeled = ColumnRange{begin, body_begin, body_end, end}.peeled_column();
    if (peeled < end) row()[peeled] = source[peeled];
  }

  void wait_for(int first_column, int end_column) const {
    const int last = (byte_of(smaller(end_column, end)) - 1) / kPieceBytes;
    for (int piece = byte_of(first_column) / kPieceBytes; piece <= last; ++piece) {
      barrier(piece).wait(0);
    }
  }
};

GRPOJIT_INLINE void share_with_cluster(SpanSums* slot, const SpanSums& sums) {
  if (lane_index() >= spec::kCluster) return;
  if constexpr (spec::kCluster == 1) {
    *slot = sums;
  } else {
    asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %3};" ::"r"(in_block(shared_address(slot), lane_index())),
                 "f"(sums.maximum), "f"(sums.sum), "f"(sums.weighted)
                 : "memory");
  }
}

GRPOJIT_KERNEL(row_one_pass, RowArgs) {
  using Source = spec::CoefficientSource;
  extern __shared__ __align__(128) char slice_buffer[];
  __shared__ u64 barriers[kPieces];
  __shared__ SpanSums spans[kSpans];
  __shared__ Source::Inputs inputs;
  __shared__ float target_logit;

  const RowJob job = find_row(args, team.block() / spec::kCluster);
  const int first_span = team.block() % spec::kCluster * kSpansPerSlice;
  const int end_span = smaller(first_span + kSpansPerSlice, kSpans);
  const int begin = first_span * kSpanColumns;
  const int end = smaller(end_span * kSpanColumns, spec::kVocab);
  if (!job.live()) {
    if (job.needs_zeros) write_zeros(job.gradient, begin, end);
    return;
  }

  // No block may write to a neighbour that has not started.
  if constexpr (spec::kCluster > 1) cluster_arrive_relaxed();
  const Slice slice{slice_buffer, barriers, begin, end, spec::kAligned ? 0 : misalignment(job.logits)};
  slice.start_loading(job.logits);
  team.sync();
  if (team.rank() == Team::kSize - 1) {
    target_logit = to_float(job.logits[job.token.target]);
    inputs = Source::load(args.batch, args.loss, job.index, job.token);
  }
  if constexpr (spec::kCluster > 1) cluster_wait();
  __syncwarp();

#pragma unroll 1
  for (int span = first_span + warp_index(); span < end_span; span += Team::kWarps) {
    slice.wait_for(span * kSpanColumns, (span + 1) * kSpanColumns);
    share_with_cluster(&spans[span], sum_span<true>(slice.row(), span, args.transform));
  }
  slice.wait_for(begin, end);
  // After this the whole row has been read, so the gradient may overwrite it.
  if constexpr (spec::kCluster > 1) {
    cluster_sync();
  } else {
    team.sync();
  }

  const RowStatistics statistics = combine_spans(spans, target_logit, args.transform);
  const bool publish = begin == 0 && team.rank() == 0;
  if (publish) publish_statistics(args.batch, args.outputs, job.index, job.token, statistics);
  const Coefficients coefficients =
      Source::apply(args.batch, args.loss, job.index, inputs, statistics, publish);
  if (coefficients.zero()) {
    if (job.needs_zeros) write_zeros(job.gradient, begin, end);
    return;
  }
  const RowGradient row = row_gradient(job.token.target, statistics, coefficients,
                                       args.transform.slope, args.normalised);
  write_gradient_range<false>(slice.row(), job.gradient, begin, end, row, args.transform);
}

}  // namespace grpojit::kernel
