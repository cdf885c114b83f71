// The `Machine` of tile_scheduler.h on a GPU.
#pragma once

#include "templates/gemm/operand_stage.h"

namespace grpojit::kernel {

// A consumer uses it with its whole warp, and the other roles with one thread.
template <bool kWholeWarp>
class SchedulerMachine {
 public:
  // The mailbox's two barriers, and then its words, follow the barriers of the stages.
  SchedulerMachine(const GemmArgs& args, const Stage& shared)
      : args_(args), base_(shared.barrier(2 * spec::kStages).address) {}

  void init_barriers() const {
    full().init(1);
    empty().init((kConsumerWarps + 1) * cluster_size());
  }

  SchedulerCounters& counters() const { return *args_.scheduler; }
  static int load(const int* counter) { return *static_cast<const volatile int*>(counter); }
  static void add(int* counter, int amount) { atomicAdd(counter, amount); }
  static int increment(int* counter) { return atomicAdd(counter, 1); }
  static void set_bits(int* counter, int bits) { atomicOr(counter, bits); }
  static int set_if_zero(int* counter, int value) { return atomicCAS(counter, 0, value); }
  static void fence() { __threadfence(); }

  void wait_until_released(int parity) const { empty().wait(parity); }

  void post(int rank, const Tile& tile) const {
    const int words[kWords]{tile.row,    tile.column, tile.k_begin, tile.k_end,
                            tile.splits, tile.split,  tile.slot};
    if (rank == 0) {
#pragma unroll
      for (int i = 0; i < kWords; ++i)
        asm volatile("st.shared.b32 [%0], %1;" ::"r"(word(i)), "r"(words[i]) : "memory");
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(full().address) : "memory");
      return;
    }
    // Stores that count toward the barrier need no fence across the cluster.
    const u32 barrier = in_block(full().address, rank);
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier),
                 "n"(sizeof(words))
                 : "memory");
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
              in_block(word(i), rank)),
          "r"(words[i]), "r"(barrier)
          : "memory");
    }
  }

  Tile read(int parity) const {
    full().wait(parity);
    // The lane that will arrive reads alone, since an arrival orders only its own thread's reads.
    int words[kWords]{};
    if (is_reader()) {
#pragma unroll
      for (int i = 0; i < kWords; ++i)
        asm volatile("ld.shared.b32 %0, [%1];" : "=r"(words[i]) : "r"(word(i)) : "memory");
    }
    // A shuffle tells the compiler that the warp agrees, and keeps any lane from missing the phase.
    const auto get = [&](int i) {
      return kWholeWarp ? __shfl_sync(kAllLanes, words[i], 0) : words[i];
    };
    return {get(0), get(1), get(2), get(3), get(4), get(5), get(6)};
  }

  void release() const {
    if (is_reader()) empty().arrive_in_block(0);
  }

 private:
  static constexpr int kWords = sizeof(Tile) / sizeof(int);

  static bool is_reader() { return !kWholeWarp || lane_index() == 0; }
  Barrier full() const { return {base_}; }
  Barrier empty() const { return {base_ + 8}; }
  u32 word(int i) const { return base_ + 16 + 4 * i; }

  const GemmArgs& args_;
  u32 base_;
};

}  // namespace grpojit::kernel
