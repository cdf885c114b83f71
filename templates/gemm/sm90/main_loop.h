// The main loop of every Hopper GEMM: persistent and warp-specialised, like CUTLASS's cooperative
// kernel. One thread of the producer warpgroup issues TMA loads into a ring of shared-memory
// stages, each with a full and an empty mbarrier. In a cluster of two, each block loads half of B
// and multicasts it. One consumer warpgroup for each 64 rows of the tile issues wgmma on the full
// stages, accumulates in registers, and then runs the epilogue, while the producer already loads
// the next tile. The producer gives most of its registers to the consumers. Another thread of its
// warpgroup is the dynamic tile scheduler, which tile_scheduler.h describes.
//
// The epilogue says which GEMM this is:
//
//   using Args = ...;                                // derived from GemmArgs
//   static constexpr bool kTransposeA, kTransposeB;  // whether k runs down that operand's rows
//   static constexpr bool kSplits;                   // whether tiles may be split-K
//   static Extent extent(const Args&);
//   Epilogue(const Args&, const Extent&, const Fragment&);  // before the tile's products
//   void finish(const Args&, const Extent&, Fragment&);
//   static int k_end(const Args&, int first_row, int k);  // optional; ends a stack early
//   static bool only_sums(const Args&);  // optional; whether a SumDrain takes its place
#pragma once

#include "templates/device/cuda/wgmma.h"
#include "templates/gemm/fragment.h"
#include "templates/gemm/operand_stage.h"
#include "templates/gemm/sm90/scheduler_machine.h"
#include "templates/gemm/sm90/stagger.h"
#include "templates/gemm/sm90/sum_drain.h"
#include "templates/gemm/sm90/tile_scheduler.h"
#include "templates/gemm/split_sums.h"

namespace grpojit::kernel {

using EpilogueArgs = spec::Epilogue::Args;

inline constexpr int kProducerWarp = kConsumerWarps;
inline constexpr int kSchedulerWarp = kConsumerWarps + 1;

// A place in the ring of stages, each of which has a full and an empty barrier.
struct Ring : Stage {
  int parity = 0;

  Barrier full() const { return barrier(index); }
  Barrier empty() const { return barrier(spec::kStages + index); }

  void advance() {
    if (++index < spec::kStages) return;
    index = 0;
    parity ^= 1;
  }
};

// The tiles in their order, each with the range of k that the epilogue asks for.
template <typename Epilogue>
struct EpilogueTiles : Tiles {
  const EpilogueArgs& args;

  EpilogueTiles(const EpilogueArgs& args, const Extent& extent)
      : Tiles(extent, Epilogue::kSplits ? args.split.tiles : 0), args(args) {}

  Tile tile_at(int index, int rank, int group) const {
    Tile tile = Tiles::tile_at(index, rank, group);
    if constexpr (requires { Epilogue::k_end; })
      tile.k_end = Epilogue::k_end(args, tile.row - rank * spec::kTileRows, tile.k_end);
    return tile;
  }
};

template <typename Epilogue>
GRPOJIT_INLINE void produce(const EpilogueArgs& args, const Extent& extent, Ring ring) {
  SchedulerMachine</*kWholeWarp=*/false> machine(args, ring);
  const int clusters = static_cast<int>(gridDim.x) / cluster_size();
  produce_tiles(machine, cluster_rank(), clusters, args.pace, [&](const Tile& tile, int k) {
    ring.empty().wait(ring.parity ^ 1);
    load_stage<Epilogue>(args, extent, tile, k, ring, ring.full());
    ring.advance();
  });
}

// One consumer warp.
template <typename Epilogue>
class Consumer {
 public:
  Consumer(const EpilogueArgs& args, const Extent& extent, Ring ring, int warp)
      : args_(args), extent_(extent), ring_(ring), warp_(warp) {}

  GRPOJIT_INLINE void run() {
    if constexpr (requires { Epilogue::only_sums; }) {
      if (Epilogue::only_sums(args_)) return add_tiles_to_sums();
    }
    for_each_tile([&](const Tile& tile, Fragment& fragment) {
      Epilogue epilogue(args_, extent_, fragment);
      multiply(tile, Stagger(extent_, tile), fragment, [](int /*k*/) {});
      if (Epilogue::kSplits && tile.splits > 1 &&
          !reduce_split_k(args_.split, tile, warp_, fragment))
        return;
      epilogue.finish(args_, extent_, fragment);
    });
  }

 private:
  int row_box() const { return warp_ / 4; }

  GRPOJIT_INLINE void add_tiles_to_sums() {
    SumDrain drain(ring_.staging(warp_));
    for_each_tile([&](const Tile& tile, Fragment& fragment) {
      // The drain leaves too little of an epilogue to repay staggering.
      multiply(tile, Stagger(), fragment, [&](int k) {
        drain.step(args_, extent_, fragment, ceil_div(tile.k_end - k, kBoxSide));
      });
      drain.take(args_, fragment);
    });
    drain.flush(args_);
  }

  // Each block multicasts into the other's stage, so both producers must hear that it is free.
  GRPOJIT_INLINE static void release(Barrier empty) {
    if (lane_index() < cluster_size()) empty.arrive_in_block(lane_index());
  }

  // Visits the tiles in which the warp's warpgroup has rows, each with a fragment of zeros.
  template <typename Visit>
  GRPOJIT_INLINE void for_each_tile(Visit visit) {
    SchedulerMachine</*kWholeWarp=*/true> machine(args_, ring_);
    consume_tiles(machine, [&](Tile tile) {
      if (tile.row + row_box() * kBoxSide < extent_.m) {
        Fragment fragment{
            {}, {}, tile.row + warp_ * kStoreBoxRows, tile.column, ring_.staging(warp_)};
        return visit(tile, fragment);
      }
#pragma unroll 1
      for (int k = tile.k_begin; k < tile.k_end; k += kBoxSide, ring_.advance()) {
        ring_.full().wait(ring_.parity);
        __syncwarp();
        release(ring_.empty());
      }
    });
  }

  // `meanwhile(k)` runs while the tensor cores work on that step.
  template <typename Meanwhile>
  GRPOJIT_INLINE void multiply(const Tile& tile, Stagger stagger, Fragment& fragment,
                               Meanwhile meanwhile) {
    Barrier in_use{};
    pin_registers(fragment.values);
#pragma unroll 1
    for (int k = tile.k_begin; k < tile.k_end; k += kBoxSide, ring_.advance()) {
      stagger.before_step(row_box(), k);
      ring_.full().wait(ring_.parity);
      mma_begin();
#pragma unroll
      for (int step = 0; step < kBoxSide / kMmaDepth; ++step) {
        mma<Epilogue::kTransposeA, Epilogue::kTransposeB>(
            fragment.values, operand_descriptor<Epilogue::kTransposeA>(ring_.a(row_box()), step),
            operand_descriptor<Epilogue::kTransposeB>(ring_.b(0), step));
      }
      mma_commit();
      mma_wait<1>();
      if (k > tile.k_begin) release(in_use);
      in_use = ring_.empty();
      meanwhile(k);
    }
    stagger.after_steps(row_box());
    mma_wait<0>();
    pin_registers(fragment.values);
    if (tile.k_end > 0) release(in_use);
  }

  const EpilogueArgs& args_;
  const Extent& extent_;
  Ring ring_;
  int warp_;
};

GRPOJIT_INLINE void run_gemm(const EpilogueArgs& args, Team team) {
  using Epilogue = spec::Epilogue;
  // The swizzle repeats every 1024 bytes.
  extern __shared__ __align__(1024) char shared_memory[];
  const Ring ring{{shared_address(shared_memory)}};
  if (team.rank() == 0) {
    for (Ring place = ring; place.parity == 0; place.advance()) {
      place.full().init(1);
      place.empty().init(kConsumerWarps * cluster_size());
    }
    SchedulerMachine</*kWholeWarp=*/false>(args, ring).init_barriers();
    publish_barriers();
  }
  const Extent extent = Epilogue::extent(args);
  cluster_sync();

  // The shuffle tells the compiler that the warp agrees, which keeps descriptors in uniform
  // registers.
  const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
  if (warp >= kConsumerWarps) {
    if constexpr (kRowBoxes > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == kProducerWarp) {
      if (elect_one()) produce<Epilogue>(args, extent, ring);
    } else if (warp == kSchedulerWarp && cluster_rank() == 0 && elect_one()) {
      SchedulerMachine</*kWholeWarp=*/false> machine(args, ring);
      schedule_tiles(machine, EpilogueTiles<Epilogue>(args, extent), cluster_size(), args.group);
    }
  } else {
    if constexpr (kRowBoxes > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Consumer<Epilogue>(args, extent, ring, warp).run();
    if (lane_index() == 0) wait_for_stores<0>();
  }
  // A block's barriers must outlive its neighbour's last signal.
  __syncwarp();
  cluster_sync();
}

}  // namespace grpojit::kernel
