// Sums a row with one read. Each block of a cluster keeps a slice of the row in shared memory, and
// sends its spans' sums to all the others.
#pragma once

#include "templates/cuda/async.h"
#include "templates/cuda/row_gradient.h"
#include "templates/cuda/row_sums.h"

namespace grpojit::kernel {

inline constexpr int kSpansPerSlice = ceil_div(kSpans, spec::kCluster);
// A slice arrives in pieces, so that summing starts before all of it is there.
inline constexpr int kPieceBytes = 16384;
inline constexpr int kPieces = ceil_div(
    static_cast<int>(slice_bytes(kRowBytes, spec::kCluster)) + (spec::kAligned ? 0 : kPackBytes),
    kPieceBytes);

// The columns [begin, end) of a row, at the same offset within 16 bytes as in global memory.
struct Slice {
  char* buffer;
  u64* barriers;
  int begin;
  int end;
  int shift;

  int byte_of(int column) const {
    return shift + (column - begin) * static_cast<int>(sizeof(Logit));
  }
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
        if (bytes > 0)
          bulk_load(shared_address(buffer + from), image + from, bytes, barrier(piece));
      }
    }
    const int peeled = ColumnRange{begin, body_begin, body_end, end}.peeled_column();
    if (peeled < end) row()[peeled] = source[peeled];
  }

  void wait_for(int first_column, int end_column) const {
    const int last = (byte_of(smaller(end_column, end)) - 1) / kPieceBytes;
#pragma unroll 1
    for (int piece = byte_of(first_column) / kPieceBytes; piece <= last; ++piece) {
      barrier(piece).wait(0);
    }
  }
};

// These stores count toward a barrier in the block that they reach. A cluster barrier in their
// place would have to wait for every store that the multiprocessor has in flight.
GRPOJIT_INLINE void share_with_cluster(SpanSums* slot, const SpanSums& sums, Barrier arrived) {
  if (lane_index() >= spec::kCluster) return;
  if constexpr (spec::kCluster == 1) {
    *slot = sums;
  } else {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
        "[%5];" ::"r"(in_block(shared_address(slot), lane_index())),
        "f"(sums.maximum), "f"(sums.sum), "f"(sums.weighted), "f"(sums.target_logit),
        "r"(in_block(arrived.address, lane_index()))
        : "memory");
  }
}

// A block's part of its cluster's row.
struct SliceJob {
  RowJob job;
  int row;
  int begin;
  int end;
};

GRPOJIT_INLINE SliceJob find_slice(const RowArgs& args) {
  const auto row = static_cast<int>(blockIdx.x / spec::kCluster);
  const int begin = static_cast<int>(blockIdx.x % spec::kCluster) * kSpansPerSlice * kSpanColumns;
  return {find_row(args, row), row, begin,
          smaller(begin + kSpansPerSlice * kSpanColumns, spec::kVocab)};
}

// A cluster holds its multiprocessors while it waits, sums and writes. Fetching a later row into
// L2 keeps memory busy meanwhile.
GRPOJIT_INLINE void prefetch_later_slice(const RowArgs& args, const SliceJob& own) {
  if (args.rows_ahead == 0 || own.row + args.rows_ahead >= args.row_count) return;
  const RowJob later = find_row(args, own.row + args.rows_ahead);
  if (!later.live()) return;
  const u64 begin = round_up<u64>(reinterpret_cast<u64>(later.logits + own.begin), kPackBytes);
  const u64 end = reinterpret_cast<u64>(later.logits + own.end) / kPackBytes * kPackBytes;
  if (begin < end)
    bulk_prefetch(reinterpret_cast<const void*>(begin), static_cast<int>(end - begin));
}

// The block's last warp calls `meanwhile` as the slice loads. Later it calls `finish` with the
// row's statistics; by then the cluster has read the whole row, so a gradient may overwrite it.
template <typename Meanwhile, typename Finish>
GRPOJIT_INLINE Slice sum_row_in_cluster(const RowArgs& args, const SliceJob& own,
                                        Meanwhile meanwhile, Finish finish) {
  extern __shared__ __align__(128) char slice_buffer[];
  __shared__ u64 barriers[kPieces + 1];
  __shared__ SpanSums spans[kSpans];
  const RowJob& job = own.job;
  const Slice slice{slice_buffer, barriers, own.begin, own.end,
                    spec::kAligned ? 0 : misalignment(job.logits)};
  const Barrier sums_arrived = slice.barrier(kPieces);
  if (spec::kCluster > 1 && threadIdx.x == 0) {
    sums_arrived.init(1);
    sums_arrived.arrive_expecting(sizeof(spans));
  }
  slice.start_loading(job.logits);
  __syncthreads();
  // No block may write to a neighbour that is not ready.
  if constexpr (spec::kCluster > 1) cluster_arrive_relaxed();
  const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
  if (threadIdx.x == kWarpSize) prefetch_later_slice(args, own);
  if (warp == Team::kWarps - 1) meanwhile();
  __syncwarp();
  if constexpr (spec::kCluster > 1) cluster_wait();

  const int target_span = job.token.target / kSpanColumns;
#pragma unroll 1
  for (int span = own.begin / kSpanColumns + warp; span * kSpanColumns < own.end;
       span += Team::kWarps) {
    // A shifted load touches the column after its own.
    slice.wait_for(span * kSpanColumns, (span + 1) * kSpanColumns + (spec::kAligned ? 0 : 1));
    __syncwarp();
    SpanSums sums = sum_span<true>(slice.row(), span, args.transform);
    if (span == target_span) sums.target_logit = to_float(slice.row()[job.token.target]);
    share_with_cluster(&spans[span], sums, sums_arrived);
  }
  if constexpr (spec::kCluster == 1) __syncthreads();
  if (warp != Team::kWarps - 1) return slice;

  if constexpr (spec::kCluster > 1) sums_arrived.wait(0);
  __syncwarp();
  const RowStatistics statistics =
      combine_spans(spans, spans[target_span].target_logit, args.transform);
  const bool publish = own.begin == 0 && lane_index() == 0;
  if (publish) publish_statistics(args.batch, args.outputs, job.index, job.token, statistics);
  finish(statistics, publish);
  return slice;
}

}  // namespace grpojit::kernel
