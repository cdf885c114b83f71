// The one main loop of every Hopper product: persistent, with a warpgroup that loads through TMA
// and one that multiplies for each 64 rows of the tile. The epilogue says what the product is:
//
//   static constexpr bool kTransposeA, kTransposeB;  // whether k runs down that operand's rows
//   static Extent extent(const ProductArgs&);
//   Epilogue(const ProductArgs&, const Extent&, const Fragment&);  // before the tile's products
//   void finish(const ProductArgs&, const Extent&, Fragment&);
#pragma once

#include "templates/cuda/pacer.h"
#include "templates/cuda/sm90/fragment.h"
#include "templates/cuda/sm90/wgmma.h"
#include "templates/cuda/tile_schedule.h"

namespace grpojit::kernel {

inline constexpr int kRowBoxes = spec::kTileRows / kBoxSide;
inline constexpr int kColumnBoxes = spec::kTileColumns / kBoxSide;
inline constexpr int kStageBytes = (kRowBoxes + kColumnBoxes) * kBoxBytes;
inline constexpr int kConsumerWarps = kRowBoxes * 4;

using Tiles = TileSchedule<spec::kTileRows, spec::kTileColumns>;

// A place in the ring of stages. Shared memory holds the stages, the warps' store buffers, then a
// full and an empty barrier for each stage.
struct Ring {
  u32 base;
  int stage = 0;
  int parity = 0;

  u32 a(int box) const { return base + stage * kStageBytes + box * kBoxBytes; }
  u32 b(int box) const { return a(kRowBoxes + box); }
  u32 staging(int warp) const {
    return base + spec::kStages * kStageBytes + warp * 2 * kStoreBoxBytes;
  }
  Barrier full() const { return {staging(kConsumerWarps) + stage * 8}; }
  Barrier empty() const { return {full().address + spec::kStages * 8}; }

  void advance() {
    if (++stage < spec::kStages) return;
    stage = 0;
    parity ^= 1;
  }
};

template <typename Epilogue>
GRPOJIT_INLINE void produce(const ProductArgs& args, const Extent& extent, Ring ring) {
  const bool paired = cluster_size() == 2;
  const Tiles tiles(extent);
  Pacer pacer(args, tiles.clusters, i64{tiles.full_waves()} * ceil_div(extent.k, kBoxSide),
              cluster_rank() == 0);
  tiles.for_each(args.group, [&](Tile tile) {
    const int row_boxes = smaller(ceil_div(larger(extent.m - tile.row, 0), kBoxSide), kRowBoxes);
#pragma unroll 1
    for (int k = 0; k < extent.k; k += kBoxSide, ring.advance()) {
      ring.empty().wait(ring.parity ^ 1);
      ring.full().arrive_expecting((row_boxes + kColumnBoxes) * kBoxBytes);
#pragma unroll
      for (int box = 0; box < kRowBoxes; ++box) {
        if (box >= row_boxes) continue;
        const int m = tile.row + box * kBoxSide;
        load_box(ring.a(box), args.a, Epilogue::kTransposeA ? m : k, Epilogue::kTransposeA ? k : m,
                 ring.full());
      }
#pragma unroll
      for (int box = 0; box < kColumnBoxes; ++box) {
        const int n = tile.column + box * kBoxSide;
        const int inner = Epilogue::kTransposeB ? n : k;
        const int outer = Epilogue::kTransposeB ? k : n;
        if (!paired) {
          load_box(ring.b(box), args.b, inner, outer, ring.full());
        } else if (box / (kColumnBoxes / 2) == cluster_rank()) {
          load_box_for_pair(ring.b(box), args.b, inner, outer, ring.full());
        }
      }
      pacer.step(args);
    }
  });
  pacer.finish(args);
}

template <typename Epilogue>
GRPOJIT_INLINE void consume(const ProductArgs& args, const Extent& extent, Ring ring, int warp) {
  const int row_box = warp / 4;
  // Either block of a pair may fill a stage of the other, so both hear that it is free.
  const bool signals = lane_index() < cluster_size();
  const auto release = [&](Barrier empty) {
    if (signals) empty.arrive_in_block(lane_index());
  };
  Tiles(extent).for_each(args.group, [&](Tile tile) {
    if (tile.row + row_box * kBoxSide >= extent.m) {
#pragma unroll 1
      for (int k = 0; k < extent.k; k += kBoxSide, ring.advance()) {
        ring.full().wait(ring.parity);
        __syncwarp();
        release(ring.empty());
      }
      return;
    }

    Fragment fragment{{}, tile.row + warp * kStoreBoxRows, tile.column, ring.staging(warp)};
    Epilogue epilogue(args, extent, fragment);
    Barrier in_use{};
    pin_registers(fragment.values);
#pragma unroll 1
    for (int k = 0; k < extent.k; k += kBoxSide, ring.advance()) {
      ring.full().wait(ring.parity);
      mma_begin();
#pragma unroll
      for (int step = 0; step < kBoxSide / kMmaDepth; ++step) {
        mma<Epilogue::kTransposeA, Epilogue::kTransposeB>(
            fragment.values, operand_descriptor<Epilogue::kTransposeA>(ring.a(row_box), step),
            operand_descriptor<Epilogue::kTransposeB>(ring.b(0), step));
      }
      mma_commit();
      mma_wait<1>();
      if (k > 0) release(in_use);
      in_use = ring.empty();
    }
    mma_wait<0>();
    pin_registers(fragment.values);
    if (extent.k > 0) release(in_use);
    epilogue.finish(args, extent, fragment);
  });
  if (lane_index() == 0) wait_for_stores<0>();
}

GRPOJIT_KERNEL(product, ProductArgs) {
  using Epilogue = spec::Epilogue;
  // The swizzle repeats every 1024 bytes.
  extern __shared__ __align__(1024) char shared_memory[];
  const Ring ring{shared_address(shared_memory)};
  if (team.rank() == 0) {
    for (Ring place = ring; place.parity == 0; place.advance()) {
      place.full().init(1);
      place.empty().init(kConsumerWarps * cluster_size());
    }
    publish_barriers();
  }
  const Extent extent = Epilogue::extent(args);
  cluster_sync();

  // The shuffle tells the compiler that the warp agrees, which keeps descriptors in uniform
  // registers.
  const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
  if (warp >= kConsumerWarps) {
    if constexpr (kRowBoxes > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (team.rank() == kConsumerWarps * kWarpSize) produce<Epilogue>(args, extent, ring);
  } else {
    if constexpr (kRowBoxes > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume<Epilogue>(args, extent, ring, warp);
  }
  // A block's barriers must outlive its neighbour's last signal.
  __syncwarp();
  cluster_sync();
}

}  // namespace grpojit::kernel
