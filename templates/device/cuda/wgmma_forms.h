// The forms of wgmma that a chain of products needs: bf16 or fp16, with A in shared memory or in
// registers, and a result that may replace the accumulators.
#pragma once

#include "templates/device/cuda/wgmma.h"

namespace grpojit::kernel {

template <typename T>
inline constexpr bool kIsFloat16 = false;
template <>
inline constexpr bool kIsFloat16<Float16> = true;

template <int kCount>
GRPOJIT_INLINE void pin_registers(u32 (&words)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(words[i])::"memory");
}

// clang-format off
#define GRPOJIT_SUMS_4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define GRPOJIT_SUMS_16(i) \
  GRPOJIT_SUMS_4(i), GRPOJIT_SUMS_4((i) + 4), GRPOJIT_SUMS_4((i) + 8), GRPOJIT_SUMS_4((i) + 12)
#define GRPOJIT_SUMS_N32 GRPOJIT_SUMS_16(0)
#define GRPOJIT_SUMS_N64 GRPOJIT_SUMS_N32, GRPOJIT_SUMS_16(16)
#define GRPOJIT_SUMS_N128 GRPOJIT_SUMS_N64, GRPOJIT_SUMS_16(32), GRPOJIT_SUMS_16(48)
#define GRPOJIT_NAMES_N32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define GRPOJIT_NAMES_N64 GRPOJIT_NAMES_N32 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define GRPOJIT_NAMES_N128 GRPOJIT_NAMES_N64 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define GRPOJIT_WGMMA_OF(type, n, operands, ...) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type \
               " {" GRPOJIT_NAMES_N##n "}, " operands ";" : GRPOJIT_SUMS_N##n : __VA_ARGS__)
#define GRPOJIT_WGMMA(n, ...) \
  if constexpr (kColumns == (n) && kIsFloat16<T>) GRPOJIT_WGMMA_OF("f16", n, __VA_ARGS__); \
  if constexpr (kColumns == (n) && !kIsFloat16<T>) GRPOJIT_WGMMA_OF("bf16", n, __VA_ARGS__)
// clang-format on

// d = a b, or d += a b, over 64 rows. `d` is kColumns / 2 registers.
template <typename T, int kColumns, bool kAdd, bool kTranspose>
GRPOJIT_INLINE void mma_from_shared(float* d, u64 a, u64 b) {
  static_assert(kColumns == 32 || kColumns == 64 || kColumns == 128);
#define GRPOJIT_INPUTS "l"(a), "l"(b), "n"(int{kAdd}), "n"(int{kTranspose})
  GRPOJIT_WGMMA(32, "%16, %17, %18, 1, 1, %19, %19", GRPOJIT_INPUTS);
  GRPOJIT_WGMMA(64, "%32, %33, %34, 1, 1, %35, %35", GRPOJIT_INPUTS);
  GRPOJIT_WGMMA(128, "%64, %65, %66, 1, 1, %67, %67", GRPOJIT_INPUTS);
#undef GRPOJIT_INPUTS
}

// `a` is four registers: 16 columns of an earlier result, rounded in pairs.
template <typename T, int kColumns, bool kAdd, bool kTransposeB>
GRPOJIT_INLINE void mma_from_registers(float* d, const u32* a, u64 b) {
  static_assert(kColumns == 64 || kColumns == 128);
#define GRPOJIT_INPUTS \
  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAdd}), "n"(int{kTransposeB})
  GRPOJIT_WGMMA(64, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38", GRPOJIT_INPUTS);
  GRPOJIT_WGMMA(128, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70", GRPOJIT_INPUTS);
#undef GRPOJIT_INPUTS
}

#undef GRPOJIT_WGMMA
#undef GRPOJIT_WGMMA_OF
#undef GRPOJIT_NAMES_N128
#undef GRPOJIT_NAMES_N64
#undef GRPOJIT_NAMES_N32
#undef GRPOJIT_SUMS_N128
#undef GRPOJIT_SUMS_N64
#undef GRPOJIT_SUMS_N32
#undef GRPOJIT_SUMS_16
#undef GRPOJIT_SUMS_4

}  // namespace grpojit::kernel
