// A row in the shared memory of a cluster, a slice to each block.
#pragma once

#include "templates/device/cuda/async.h"
#include "templates/head/rows/row_gradient.h"
#include "templates/head/rows/row_sums.h"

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

  // The barriers must be ready, and the block must synchronise before it waits for the slice.
  void start_loading(const Logit* source) const {
    constexpr int kElement = sizeof(Logit);
    const int body_begin = smaller(begin + (kPackBytes - shift) % kPackBytes / kElement, end);
    const int body_end = body_begin + (end - body_begin) / kPack * kPack;
    if (threadIdx.x == 0) {
      const char* image = reinterpret_cast<const char*>(source + begin) - shift;
#pragma unroll 1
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
        "f"(sums.others.maximum), "f"(sums.others.sum), "f"(sums.others.weighted),
        "f"(sums.target_logit), "r"(in_block(arrived.address, lane_index()))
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

}  // namespace grpojit::kernel
