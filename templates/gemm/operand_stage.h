// One pipeline stage of a GEMM's operands in shared memory, and the loads that fill it.
#pragma once

#include "templates/device/cuda/tensor_copy.h"
#include "templates/gemm/tile_order.h"

namespace grpojit::kernel {

inline constexpr int kRowBoxes = spec::kTileRows / kBoxSide;
inline constexpr int kColumnBoxes = spec::kTileColumns / kBoxSide;
inline constexpr int kStageBytes = (kRowBoxes + kColumnBoxes) * kBoxBytes;
inline constexpr int kConsumerWarps = kRowBoxes * 4;

struct Tiles : TileOrder<spec::kTileRows, spec::kTileColumns> {
  explicit Tiles(const Extent& extent, int split_room = 0)
      : TileOrder(extent, static_cast<int>(gridDim.x), cluster_size(), split_room) {}

  template <typename Visit>
  GRPOJIT_INLINE void for_each(int group, Visit visit) const {
    TileOrder::for_each(static_cast<int>(blockIdx.x), group, visit);
  }
};

// Shared memory holds the stages, the warps' store buffers, and then the barriers.
struct Stage {
  u32 base;
  int index = 0;

  u32 a(int box) const { return base + index * kStageBytes + box * kBoxBytes; }
  u32 b(int box) const { return a(kRowBoxes + box); }
  u32 staging(int warp) const {
    return base + spec::kStages * kStageBytes + warp * 2 * kStoreBoxBytes;
  }
  Barrier barrier(int number) const { return {staging(kConsumerWarps) + number * 8}; }
};

// In a cluster of two, each block loads half of B and multicasts it to both. Boxes of A that lie
// past the last row are not loaded.
template <typename Epilogue>
GRPOJIT_INLINE void load_stage(const GemmArgs& args, const Extent& extent, Tile tile, int k,
                               const Stage& stage, Barrier full) {
  const int row_boxes = smaller(ceil_div(larger(extent.m - tile.row, 0), kBoxSide), kRowBoxes);
  full.arrive_expecting((row_boxes + kColumnBoxes) * kBoxBytes);
#pragma unroll
  for (int box = 0; box < kRowBoxes; ++box) {
    if (box >= row_boxes) continue;
    const int m = tile.row + box * kBoxSide;
    load_box(stage.a(box), args.a, Epilogue::kTransposeA ? m : k, Epilogue::kTransposeA ? k : m,
             full);
  }
#pragma unroll
  for (int box = 0; box < kColumnBoxes; ++box) {
    const int n = tile.column + box * kBoxSide;
    const int inner = Epilogue::kTransposeB ? n : k;
    const int outer = Epilogue::kTransposeB ? k : n;
    if (cluster_size() == 1) {
      load_box(stage.b(box), args.b, inner, outer, full);
    } else if (box / (kColumnBoxes / 2) == cluster_rank()) {
      multicast_box(stage.b(box), args.b, inner, outer, full);
    }
  }
}

}  // namespace grpojit::kernel
