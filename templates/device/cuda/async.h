// PTX for clusters, transaction barriers and bulk copies (sm_90 and later).
#pragma once

#include "templates/device/portability.h"

namespace grpojit::kernel {

GRPOJIT_INLINE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

GRPOJIT_INLINE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

GRPOJIT_INLINE int cluster_size() {
  int size;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  return size;
}

// True in one lane of the warp, all of which calls it. The compiler then knows that one thread runs
// the branch, and keeps its values in uniform registers.
GRPOJIT_INLINE bool elect_one() {
  int elected;
  asm volatile(
      "{\n"
      ".reg .pred one;\n"
      "elect.sync _|one, 0xffffffff;\n"
      "selp.b32 %0, 1, 0, one;\n"
      "}"
      : "=r"(elected));
  return elected != 0;
}

// The same place in the shared memory of the cluster's block `rank`.
GRPOJIT_INLINE u32 in_block(u32 address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

GRPOJIT_INLINE void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
GRPOJIT_INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
GRPOJIT_INLINE void cluster_sync() {
  asm volatile("barrier.cluster.arrive;" ::: "memory");
  cluster_wait();
}

// Orders ordinary accesses to shared memory before later ones by the copy engine.
GRPOJIT_INLINE void fence_for_copies() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

struct Barrier {
  u32 address;

  void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }
  void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }
  void arrive_in_block(int rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(address, rank))
                 : "memory");
  }
  // Returns once the phase of this parity is complete.
  void wait(int parity) const {
    asm volatile(
        "{\n"
        ".reg .pred done;\n"
        "again:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;\n"
        "}" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

GRPOJIT_INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  fence_for_copies();
}

// On sm_120 a copy that may go to another block links a call into the driver, which then enlarges
// every thread's stack, by 3.5 GB in all. Older NVRTCs know only that form.
#if __CUDA_ARCH__ >= 1200
#define GRPOJIT_OWN_SHARED "shared::cta"
#else
#define GRPOJIT_OWN_SHARED "shared::cluster"
#endif

// Into this block's shared memory. Both addresses and the size are multiples of 16.
GRPOJIT_INLINE void bulk_load(u32 destination, const void* source, int bytes, Barrier barrier) {
  asm volatile("cp.async.bulk." GRPOJIT_OWN_SHARED
               ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(destination),
               "l"(__cvta_generic_to_global(source)), "r"(bytes), "r"(barrier.address)
               : "memory");
}

// Adds fp32 values from shared memory to global memory, in L2. The alignment is `bulk_load`'s.
GRPOJIT_INLINE void bulk_add(void* destination, u32 source, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(
                   __cvta_generic_to_global(destination)),
               "r"(source), "r"(bytes)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Into L2. The address and the size are multiples of 16.
GRPOJIT_INLINE void bulk_prefetch(const void* source, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(source)),
               "r"(bytes)
               : "memory");
}

}  // namespace grpojit::kernel
