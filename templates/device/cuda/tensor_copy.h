// PTX for copies between shared memory and a matrix that a tensor map describes.
#pragma once

#include "templates/device/cuda/async.h"
#include "templates/device/tile_layout.h"

namespace grpojit::kernel {

// `inner` counts along the contiguous axis. What lies outside the matrix loads as 0.
GRPOJIT_INLINE void load_box(u32 destination, const TensorMap& map, int inner, int outer,
                             Barrier barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(destination),
      "l"(&map), "r"(inner), "r"(outer), "r"(barrier.address)
      : "memory");
}

// From one matrix of a stack.
GRPOJIT_INLINE void load_box(u32 destination, const TensorMap& map, int inner, int outer, int layer,
                             Barrier barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(destination),
      "l"(&map), "r"(inner), "r"(outer), "r"(layer), "r"(barrier.address)
      : "memory");
}

// The same box, into L2.
GRPOJIT_INLINE void prefetch_box(const TensorMap& map, int inner, int outer, int layer) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(inner), "r"(outer), "r"(layer)
               : "memory");
}

// Into the same place, and signalling the same barrier, in both blocks of a cluster of two.
GRPOJIT_INLINE void multicast_box(u32 destination, const TensorMap& map, int inner, int outer,
                                  Barrier barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(destination),
      "l"(&map), "r"(inner), "r"(outer), "r"(barrier.address), "h"(u16{3})
      : "memory");
}

// What lies outside the matrix is not stored.
GRPOJIT_INLINE void store_box(const TensorMap& map, int inner, int outer, u32 source) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
      "r"(inner), "r"(outer), "r"(source)
      : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// The same, but adds fp32 values to the matrix, in L2.
GRPOJIT_INLINE void add_box(const TensorMap& map, int inner, int outer, u32 source) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%0, {%1, %2}], [%3];" ::
          "l"(&map),
      "r"(inner), "r"(outer), "r"(source)
      : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Returns once at most kPending of this thread's stores still read shared memory.
template <int kPending>
GRPOJIT_INLINE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace grpojit::kernel
