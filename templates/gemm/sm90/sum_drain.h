// The epilogue of a GEMM that only adds its tiles to fp32 sums. A tile is four times the size of
// the buffers that it leaves through, so the tensor cores would idle while it waited for them.
// Instead a warp moves most of it to spare registers, and sends that a box at a time, between the
// MMAs of its next tile.
#pragma once

#include "templates/gemm/fragment.h"
#include "templates/gemm/tile_order.h"

namespace grpojit::kernel {

class SumDrain {
 public:
  explicit SumDrain(u32 staging) : staging_(staging) {}

  // Called after each k step's MMAs are issued. `steps_left` counts that step too.
  GRPOJIT_INLINE void step(const GemmArgs& args, const Extent& extent, const Fragment& fragment,
                           int steps_left) {
    if (steps_left % kStepsPerBox == 0) send_next(args);
    // The sums reach L2 shortly before the tile is added to them, two of the warp's rows in each
    // step. Asked for all at once, they would hold up the operands.
    const int row = fragment.warp_row + lane_index();
    if (args.add_partial && steps_left == kPrefetchLead + lane_index() / 2 &&
        lane_index() < kStoreBoxRows && row < extent.m) {
      bulk_prefetch(args.partial.row(row) + fragment.tile_column * sizeof(float),
                    smaller(spec::kTileColumns, extent.n - fragment.tile_column) * sizeof(float));
    }
  }

  // Takes a finished tile.
  GRPOJIT_INLINE void take(const GemmArgs& args, const Fragment& fragment) {
    flush(args);
    row_ = fragment.warp_row;
    column_ = fragment.tile_column;
#pragma unroll
    for (int box = 0; box < kFirstHeld; ++box) send(args, box, fragment.values + box * kPerBox);
#pragma unroll
    for (int i = 0; i < kHeld * kPerBox; ++i) held_[i] = fragment.values[kFirstHeld * kPerBox + i];
    next_ = 0;
  }

  GRPOJIT_INLINE void flush(const GemmArgs& args) {
#pragma unroll 1
    while (next_ < kHeld) send_next(args);
  }

 private:
  static constexpr int kPerBox = Fragment::kPerFloatBox;
  // Five boxes are all that a thread has registers for. Two go straight to the warp's buffers.
  static constexpr int kHeld = smaller(Fragment::kFloatBoxes - 2, 5);
  static constexpr int kFirstHeld = Fragment::kFloatBoxes - kHeld;
  static constexpr int kStepsPerBox = 3;
  static constexpr int kPrefetchLead = 3;

  GRPOJIT_INLINE void send(const GemmArgs& args, int box, const float* values) const {
    Fragment::store_float_box(args.partial_out, args.add_partial, row_, column_, staging_, box,
                              values);
  }

  // Registers can only be indexed by constants.
  GRPOJIT_INLINE void send_next(const GemmArgs& args) {
    if (next_ == kHeld) return;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (next_ == i) send(args, kFirstHeld + i, held_ + i * kPerBox);
    }
    ++next_;
  }

  u32 staging_;
  int row_ = 0;
  int column_ = 0;
  int next_ = kHeld;
  float held_[kHeld * kPerBox] = {};
};

}  // namespace grpojit::kernel
