// The Blackwell main loop of A * B^T: a persistent, warp-specialised GEMM with a static
// tile scheduler and three roles. The producer thread issues TMA loads into a ring of shared-memory
// stages; in a cluster of two, each block loads half of B and multicasts it. The MMA thread issues
// tcgen05.mma on each full stage, into one of two accumulators in tensor memory. Eight epilogue
// warps read the finished accumulator into registers and run the epilogue while the other one
// fills. Stages and accumulators each have a full and an empty mbarrier, whose use is in
// protocol.h. The epilogues are those of sm90/main_loop.h.
#pragma once

#include "templates/device/cuda/tcgen05.h"
#include "templates/gemm/fragment.h"
#include "templates/gemm/operand_stage.h"
#include "templates/gemm/sm100/protocol.h"

namespace grpojit::kernel {

using EpilogueArgs = spec::Epilogue::Args;
using Epilogue = spec::Epilogue;
using Roles = Protocol<spec::kStages, kConsumerWarps>;

static_assert(!Epilogue::kTransposeA && !Epilogue::kTransposeB);
static_assert(spec::kTileRows == 128 &&
              Roles::kAccumulators * spec::kTileColumns == kTensorColumns);

inline constexpr int kLoaderWarp = kConsumerWarps;
inline constexpr int kMultiplierWarp = kConsumerWarps + 1;

struct Machine {
  Stage shared;
  u32 tensor_memory;

  void wait(int barrier, int parity) const {
    wait_or_trap(shared.barrier(barrier), parity);
    fence_after_wait();
  }
};

struct Loader : Machine {
  const EpilogueArgs& args;
  const Extent& extent;
  Tile tile;

  void load(int stage, int step) const {
    load_stage<Epilogue>(args, extent, tile, step * kBoxSide, {shared.base, stage},
                         shared.barrier(Roles::stage_full(stage)));
  }
};

struct Multiplier : Machine {
  void multiply(int index, int accumulator, bool adds) const {
    const Stage stage{shared.base, index};
#pragma unroll
    for (int step = 0; step < kBoxSide / kMmaDepth; ++step) {
      multiply_into(tcgen05::tensor_address(tensor_memory, 0, accumulator * spec::kTileColumns),
                    tcgen05::operand_descriptor(stage.a(0), step),
                    tcgen05::operand_descriptor(stage.b(0), step),
                    tcgen05::instruction_descriptor(spec::kTileRows, spec::kTileColumns),
                    adds || step > 0);
    }
  }

  void release_stage(int barrier) const {
    if (cluster_size() == 1) return commit(shared.barrier(barrier));
    commit_multicast(shared.barrier(barrier));
  }

  void publish(int barrier) const { commit(shared.barrier(barrier)); }
};

struct Reader : Machine {
  Fragment& fragment;
  int warp;

  GRPOJIT_INLINE void read(int accumulator) const {
    __syncwarp();
#pragma unroll
    for (int box = 0; box < Fragment::kBoxes; ++box) {
      read_box(tcgen05::tensor_address(tensor_memory, tcgen05::first_row_of(warp),
                                       accumulator * spec::kTileColumns + box * kBoxSide),
               &fragment.at(0, box * Fragment::kPerBox));
    }
  }

  void arrive(int barrier) const {
    fence_before_signal();
    __syncwarp();
    if (lane_index() == 0) shared.barrier(barrier).arrive_in_block(cluster_rank());
  }
};

GRPOJIT_INLINE void run_epilogues(const EpilogueArgs& args, const Extent& extent,
                                  const Machine& machine, int warp) {
  Roles role;
  Tiles(extent).for_each(args.group, [&](Tile tile) {
    Fragment fragment{
        {}, {}, tile.row + tcgen05::first_row_of(warp), tile.column, machine.shared.staging(warp)};
    Epilogue epilogue(args, extent, fragment);
    Reader reader{machine, fragment, warp};
    role.read_tile(reader);
    // Rows past the last come from boxes that were never loaded.
    if (fragment.warp_row < extent.m) epilogue.finish(args, extent, fragment);
  });
  if (lane_index() == 0) wait_for_stores<0>();
}

GRPOJIT_INLINE void run_gemm(const EpilogueArgs& args, Team team) {
  // The swizzle repeats every 1024 bytes.
  extern __shared__ __align__(1024) char shared_memory[];
  const Stage shared{shared_address(shared_memory)};
  const u32 address_slot = shared.barrier(Roles::kBarriers).address;
  const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
  if (team.rank() == 0) {
    for (int barrier = 0; barrier < Roles::kBarriers; ++barrier)
      shared.barrier(barrier).init(Roles::arrivals_at(barrier, cluster_size()));
    publish_barriers();
  }
  __syncwarp();
  if (warp == kMultiplierWarp) allocate_tensor_memory(address_slot);
  const Extent extent = Epilogue::extent(args);
  fence_before_signal();
  cluster_sync();
  fence_after_wait();

  const Machine machine{
      shared, *reinterpret_cast<volatile u32*>(shared_memory + (address_slot - shared.base))};
  const int steps = ceil_div(extent.k, kBoxSide);
  if (warp < kConsumerWarps) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    run_epilogues(args, extent, machine, warp);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    Roles role;
    if (team.rank() == kLoaderWarp * kWarpSize) {
      Tiles(extent).for_each(args.group, [&](Tile tile) {
        Loader loader{machine, args, extent, tile};
        role.load_tile(loader, steps);
      });
      role.finish_loading(machine);
    } else if (team.rank() == kMultiplierWarp * kWarpSize) {
      Multiplier multiplier{machine};
      Tiles(extent).for_each(args.group,
                             [&](Tile /*tile*/) { role.multiply_tile(multiplier, steps); });
    }
  }
  __syncwarp();
  fence_before_signal();
  cluster_sync();
  fence_after_wait();
  if (warp == kMultiplierWarp) free_tensor_memory(machine.tensor_memory);
}

}  // namespace grpojit::kernel
