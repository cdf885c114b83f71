// PTX for Hopper's warpgroup matrix instructions, on bf16 boxes with the 128-byte swizzle.
#pragma once

#include "templates/device/portability.h"
#include "templates/device/tile_layout.h"

namespace grpojit::kernel {

// Describes slice `step`, kMmaDepth deep, of boxes that lie one after another from `address`. A
// transposed box has the product's k axis down its rows, not along them.
template <bool kTransposed>
GRPOJIT_INLINE u64 operand_descriptor(u32 address, int step) {
  constexpr u32 kRowBytes = kBoxSide * 2;
  constexpr u64 kBetweenBoxes = kTransposed ? kBoxBytes >> 4 : 1;
  constexpr u64 kBetweenEightRows = 8 * kRowBytes >> 4;
  constexpr u64 kSwizzle128 = 1;
  const u32 start =
      ((address & 0x3ffff) >> 4) + step * ((kTransposed ? kRowBytes : 2) * kMmaDepth >> 4);
  return start | kBetweenBoxes << 16 | kBetweenEightRows << 32 | kSwizzle128 << 62;
}

GRPOJIT_INLINE void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
GRPOJIT_INLINE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
GRPOJIT_INLINE void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Stops the compiler from moving uses of the accumulators across this point.
template <int kCount>
GRPOJIT_INLINE void pin_registers(float (&d)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

#define GRPOJIT_4_REGISTERS(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define GRPOJIT_32_REGISTERS(i)                                                                    \
  GRPOJIT_4_REGISTERS(i), GRPOJIT_4_REGISTERS((i) + 4), GRPOJIT_4_REGISTERS((i) + 8),              \
      GRPOJIT_4_REGISTERS((i) + 12), GRPOJIT_4_REGISTERS((i) + 16), GRPOJIT_4_REGISTERS((i) + 20), \
      GRPOJIT_4_REGISTERS((i) + 24), GRPOJIT_4_REGISTERS((i) + 28)

// d += a b, over 64 rows and 2 kCount columns.
template <bool kTransposeA, bool kTransposeB, int kCount>
GRPOJIT_INLINE void mma(float (&d)[kCount], u64 a, u64 b) {
  static_assert(kCount == 64 || kCount == 128);
  if constexpr (kCount == 64) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, "
        "%12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, "
        "%24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, "
        "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, "
        "%60, %61, %62, %63},"
        " %64, %65, 1, 1, 1, %66, %67;"
        : GRPOJIT_32_REGISTERS(0), GRPOJIT_32_REGISTERS(32)
        : "l"(a), "l"(b), "n"(int{kTransposeA}), "n"(int{kTransposeB}));
  } else {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, "
        "%12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, "
        "%24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, "
        "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, "
        "%60, %61, %62, %63, %64, %65, %66, %67, %68, %69, %70, %71, "
        "%72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, "
        "%84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "
        "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, "
        "%108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, "
        "%120, %121, %122, %123, %124, %125, %126, %127},"
        " %128, %129, 1, 1, 1, %130, %131;"
        : GRPOJIT_32_REGISTERS(0), GRPOJIT_32_REGISTERS(32), GRPOJIT_32_REGISTERS(64),
          GRPOJIT_32_REGISTERS(96)
        : "l"(a), "l"(b), "n"(int{kTransposeA}), "n"(int{kTransposeB}));
  }
}

#undef GRPOJIT_32_REGISTERS
#undef GRPOJIT_4_REGISTERS

}  // namespace grpojit::kernel
