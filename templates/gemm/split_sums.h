// The split-K reduction. Each warp stores its partial sums, and the last of a tile's splits to
// arrive adds them up, so that none waits. It adds them in the order of k, so the bits do not
// depend on which one that is.
#pragma once

#include "templates/gemm/fragment.h"
#include "templates/gemm/tile_order.h"

namespace grpojit::kernel {

// Returns whether the fragment now holds the whole sum. The whole warp calls it.
GRPOJIT_INLINE bool reduce_split_k(const SplitRoom& room, const Tile& tile, int warp,
                                   Fragment& fragment) {
  constexpr int kQuads = sizeof(fragment.values) / sizeof(float4);
  constexpr int kQuadsOfSplit = kQuads * kWarpSize;
  const int place = tile.slot * kSplitTileWarps + warp;
  float4* sums =
      reinterpret_cast<float4*>(room.sums) + place * tile.splits * kQuadsOfSplit + lane_index();
  float* values = fragment.values;
#pragma unroll
  for (int i = 0; i < kQuads; ++i) {
    __stcg(sums + tile.split * kQuadsOfSplit + i * kWarpSize,
           make_float4(values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]));
  }
  __threadfence();
  __syncwarp();
  const int earlier = lane_index() == 0 ? atomicAdd(room.arrivals + place, 1) : 0;
  if (__shfl_sync(kAllLanes, earlier, 0) != tile.splits - 1) return false;
  __threadfence();

#pragma unroll
  for (float& value : fragment.values) value = 0;
#pragma unroll 1
  for (int split = 0; split < tile.splits; ++split, sums += kQuadsOfSplit) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float4 quad = __ldcg(sums + i * kWarpSize);
      values[4 * i] += quad.x;
      values[4 * i + 1] += quad.y;
      values[4 * i + 2] += quad.z;
      values[4 * i + 3] += quad.w;
    }
  }
  return true;
}

}  // namespace grpojit::kernel
