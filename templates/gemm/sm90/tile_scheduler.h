// The dynamic tile scheduler of the Hopper GEMMs. Clusters claim units of work from a global
// counter as they come free, so a cluster that another stream's kernel keeps out delays nobody:
// when at last it starts, it finds nothing left. A unit's result does not depend on which cluster
// computes it.
//
// A scheduler thread in each cluster's first block claims a unit, and posts each block's tile in a
// mailbox in that block's shared memory. It claims the next once every reader has released the
// mailbox: the consumer warps do so at once, and the producers shortly before the tile's end. The
// last cluster to finish zeroes the counters for the next launch.
//
// It is written over a `Machine`, so that the tests run the very same steps on the host:
//
//   counters()                    the SchedulerCounters, in global memory
//   load, add, set_bits           atomics on them
//   increment, set_if_zero        atomics that give the old value
//   fence()                       orders this thread's accesses to global memory
//   post(rank, tile)              fills that block's mailbox, and ends a phase of its full barrier
//   read(parity)                  the tile, once that phase has ended
//   release()                     one arrival at the first block's empty barrier
//   wait_until_released(parity)   for that phase of the empty barrier
#pragma once

#include "templates/gemm/sm90/pacer.h"
#include "templates/gemm/tile_order.h"

namespace grpojit::kernel {

// A tile with no splits tells the readers that none is left.
constexpr bool is_work(const abi::Tile& tile) { return tile.splits > 0; }

// The scheduler thread. `order` is a TileOrder.
template <typename Machine, typename Order>
constexpr void schedule_tiles(Machine& machine, const Order& order, int cluster, int group) {
  for (int parity = 0;; parity ^= 1) {
    const int index = machine.increment(&machine.counters().claimed);
    const bool is_left = index < order.count();
    GRPOJIT_KEEP_ROLLED
    for (int rank = 0; rank < cluster; ++rank)
      machine.post(rank, is_left ? order.tile_at(index, rank, group) : abi::Tile{.splits = 0});
    if (!is_left) return;
    machine.wait_until_released(parity);
  }
}

// A consumer warp, which calls `visit(tile)` for each tile of its block.
template <typename Machine, typename Visit>
constexpr void consume_tiles(Machine& machine, Visit visit) {
  for (int parity = 0;; parity ^= 1) {
    const abi::Tile tile = machine.read(parity);
    if (!is_work(tile)) return;
    machine.release();
    visit(tile);
  }
}

// A block's producer, which calls `load(tile, k)` for each k step of each tile.
template <typename Machine, typename Load>
constexpr void produce_tiles(Machine& machine, int rank, int clusters, int pace, Load load) {
  // The next unit is claimed this many steps before the end of a tile. That hides the atomic's
  // latency, and is late enough that the cluster really is about to come free.
  constexpr int kClaimAhead = 4;
  Pacer<Machine> pacer(machine, rank == 0 ? pace : 0);
  for (int parity = 0;; parity ^= 1) {
    const abi::Tile tile = machine.read(parity);
    if (!is_work(tile)) break;
    int steps_left = abi::ceil_div(tile.k_end - tile.k_begin, abi::kBoxSide);
    if (steps_left <= kClaimAhead) machine.release();
    GRPOJIT_KEEP_ROLLED
    for (int k = tile.k_begin; steps_left > 0; k += abi::kBoxSide) {
      load(tile, k);
      if (--steps_left == kClaimAhead) machine.release();
      pacer.step(machine, pace);
    }
  }
  if (rank != 0) return;
  pacer.finish(machine);
  // The scheduler's last claim came before its last post, so the cluster is done with the counters.
  machine.fence();
  if (machine.increment(&machine.counters().finished) != clusters - 1) return;
  machine.fence();
  machine.counters() = {};
}

}  // namespace grpojit::kernel
