// What differs between targets for scalar code: attributes, maths and 16-bit floats.
#pragma once

#include "templates/device/basics.h"

#ifdef __CUDA_ARCH__
#define GRPOJIT_INLINE __forceinline__
#define GRPOJIT_OUTLINE inline __noinline__
#define GRPOJIT_MATH(name) ::name
#else
#define GRPOJIT_INLINE [[gnu::always_inline]] inline
#define GRPOJIT_OUTLINE [[gnu::noinline]] inline
#define GRPOJIT_MATH(name) __builtin_##name
#endif

namespace grpojit::kernel {

using namespace abi;

inline constexpr float kLn2 = 0.6931471805599453F;
inline constexpr float kLargestFloat = 3.4028234e38F;

template <typename To, typename From>
GRPOJIT_INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  GRPOJIT_MATH(memcpy)(&result, &value, sizeof(To));
  return result;
}

GRPOJIT_INLINE float infinity() { return bit_cast<float>(0x7f800000U); }
GRPOJIT_INLINE float not_a_number() { return bit_cast<float>(0x7fc00000U); }

GRPOJIT_INLINE float exp(float x) { return GRPOJIT_MATH(expf)(x); }
GRPOJIT_INLINE float exp2(float x) { return GRPOJIT_MATH(exp2f)(x); }
GRPOJIT_INLINE float expm1(float x) { return GRPOJIT_MATH(expm1f)(x); }
GRPOJIT_INLINE float log(float x) { return GRPOJIT_MATH(logf)(x); }
GRPOJIT_INLINE float log2(float x) { return GRPOJIT_MATH(log2f)(x); }
GRPOJIT_INLINE float log1p(float x) { return GRPOJIT_MATH(log1pf)(x); }
GRPOJIT_INLINE float tanh(float x) { return GRPOJIT_MATH(tanhf)(x); }
GRPOJIT_INLINE float sqrt(float x) { return GRPOJIT_MATH(sqrtf)(x); }
GRPOJIT_INLINE float abs(float x) { return GRPOJIT_MATH(fabsf)(x); }
GRPOJIT_INLINE float pow(float x, float y) { return GRPOJIT_MATH(powf)(x, y); }
GRPOJIT_INLINE float fma(float x, float y, float z) { return GRPOJIT_MATH(fmaf)(x, y, z); }

struct BFloat16 {
  u16 bits;
};
struct Float16 {
  u16 bits;
};

GRPOJIT_INLINE float to_float(float x) { return x; }
GRPOJIT_INLINE float to_float(BFloat16 x) { return bit_cast<float>(u32{x.bits} << 16); }
GRPOJIT_INLINE void assign(float& to, float x) { to = x; }

#ifdef __CUDA_ARCH__
GRPOJIT_INLINE float to_float(Float16 x) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
}
GRPOJIT_INLINE void assign(Float16& to, float x) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(x));
}
GRPOJIT_INLINE void assign(BFloat16& to, float x) {
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(x));
}
GRPOJIT_INLINE u32 round_pair(float low, float high, BFloat16 /*type*/) {
  u32 word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
GRPOJIT_INLINE u32 round_pair(float low, float high, Float16 /*type*/) {
  u32 word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

// One instruction each. Results below 2^-126 are 0.
GRPOJIT_INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
GRPOJIT_INLINE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
GRPOJIT_INLINE float at_least(float x, float floor) { return ::fmaxf(x, floor); }

// Each is atomic among all blocks, and orders no other access.
GRPOJIT_INLINE int atomic_add(int* address, int value) { return atomicAdd(address, value); }
GRPOJIT_INLINE void atomic_min(i64* address, i64 value) { atomicMin(address, value); }
GRPOJIT_INLINE void atomic_replace_zero(i64* address, i64 value) {
  atomicCAS(reinterpret_cast<u64*>(address), 0, static_cast<u64>(value));
}
#else
GRPOJIT_INLINE float to_float(Float16 x) { return bit_cast<_Float16>(x.bits); }
GRPOJIT_INLINE void assign(Float16& to, float x) {
  to.bits = bit_cast<u16>(static_cast<_Float16>(x));
}
GRPOJIT_INLINE void assign(BFloat16& to, float x) {
  const auto bits = bit_cast<u32>(x);
  to.bits = x != x ? 0x7fc0 : static_cast<u16>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

GRPOJIT_INLINE float fast_exp2(float x) { return x < -126.0F ? 0.0F : exp2(x); }
GRPOJIT_INLINE float fast_log2(float x) { return log2(x); }
GRPOJIT_INLINE float at_least(float x, float floor) { return x > floor ? x : floor; }

GRPOJIT_INLINE int atomic_add(int* address, int value) {
  return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}
GRPOJIT_INLINE void atomic_min(i64* address, i64 value) {
  __atomic_fetch_min(address, value, __ATOMIC_RELAXED);
}
GRPOJIT_INLINE void atomic_replace_zero(i64* address, i64 value) {
  i64 zero = 0;
  __atomic_compare_exchange_n(address, &zero, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}
#endif

}  // namespace grpojit::kernel
