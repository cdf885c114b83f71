// PTX for Blackwell's tensor cores and tensor memory, with one block to a product.
#pragma once

#include "templates/device/cuda/async.h"
#include "templates/device/tile_layout.h"

namespace grpojit::kernel {

inline constexpr int kTensorColumns = 512;

// One whole warp calls each of these two. The address lands in shared memory, at `slot`.
GRPOJIT_INLINE void allocate_tensor_memory(u32 slot) {
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(slot),
               "r"(kTensorColumns)
               : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::: "memory");
}

GRPOJIT_INLINE void free_tensor_memory(u32 address) {
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(address),
               "r"(kTensorColumns)
               : "memory");
}

// A barrier orders no tcgen05 operation unless these stand before and after it.
GRPOJIT_INLINE void fence_before_signal() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}
GRPOJIT_INLINE void fence_after_wait() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

// One thread issues it. accumulator = a b, or += if `adds`.
GRPOJIT_INLINE void multiply_into(u32 accumulator, u64 a, u64 b, u32 instruction, bool adds) {
  asm volatile(
      "{\n"
      ".reg .pred adds;\n"
      "setp.ne.b32 adds, %4, 0;\n"
      "tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %2, %3, adds;\n"
      "}" ::"r"(accumulator),
      "l"(a), "l"(b), "r"(instruction), "r"(u32{adds})
      : "memory");
}

// Arrives once all of this thread's earlier products are done.
GRPOJIT_INLINE void commit(Barrier barrier) {
  asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(
                   barrier.address)
               : "memory");
}

GRPOJIT_INLINE void commit_multicast(Barrier barrier) {
  asm volatile(
      "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 "
      "[%0], %1;" ::"r"(barrier.address),
      "h"(u16{3})
      : "memory");
}

// The warp reads 16 lanes of 64 columns. One statement holds the wait too, so that the compiler
// cannot use the registers before they are filled.
GRPOJIT_INLINE void read_box(u32 address, float* to) {
  asm volatile(
      "tcgen05.ld.sync.aligned.16x256b.x8.b32 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, "
      "%12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, "
      "%30, %31}, [%32];\n"
      "tcgen05.wait::ld.sync.aligned;"
      : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3]), "=f"(to[4]), "=f"(to[5]), "=f"(to[6]),
        "=f"(to[7]), "=f"(to[8]), "=f"(to[9]), "=f"(to[10]), "=f"(to[11]), "=f"(to[12]),
        "=f"(to[13]), "=f"(to[14]), "=f"(to[15]), "=f"(to[16]), "=f"(to[17]), "=f"(to[18]),
        "=f"(to[19]), "=f"(to[20]), "=f"(to[21]), "=f"(to[22]), "=f"(to[23]), "=f"(to[24]),
        "=f"(to[25]), "=f"(to[26]), "=f"(to[27]), "=f"(to[28]), "=f"(to[29]), "=f"(to[30]),
        "=f"(to[31])
      : "r"(address)
      : "memory");
}

GRPOJIT_INLINE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

GRPOJIT_INLINE bool is_complete(Barrier barrier, int parity) {
  u32 done;
  asm volatile(
      "{\n"
      ".reg .pred done;\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2;\n"
      "selp.b32 %0, 1, 0, done;\n"
      "}"
      : "=r"(done)
      : "r"(barrier.address), "r"(parity)
      : "memory");
  return done != 0;
}

// A mistake in the protocol ends the launch with an error, and does not hang the card.
GRPOJIT_INLINE void wait_or_trap(Barrier barrier, int parity) {
  constexpr u64 kMostNanoseconds = 10'000'000'000;
  if (is_complete(barrier, parity)) return;
  const u64 start = nanoseconds();
#pragma unroll 1
  while (true) {
    // The clock is read first, so that a late wait has one more try.
    const bool late = nanoseconds() - start > kMostNanoseconds;
    if (is_complete(barrier, parity)) return;
    if (late) asm volatile("trap;");
  }
}

}  // namespace grpojit::kernel
