// Sixteen floats at a time. The width is fixed, so the order of sums is the same on every CPU.
#pragma once

#include "templates/device/portability.h"

namespace grpojit::kernel {

inline constexpr int kLanes = 16;

template <typename T>
using Vector = T __attribute__((ext_vector_type(kLanes)));
using Lanes = Vector<float>;

GRPOJIT_INLINE Vector<int> lane_numbers() {
  return {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
}

GRPOJIT_INLINE Lanes at_least(Lanes x, Lanes floor) { return x > floor ? x : floor; }

// Fused where the CPU has the instruction; emulating it elsewhere would be very slow.
GRPOJIT_INLINE Lanes fma(Lanes x, Lanes y, Lanes z) {
#pragma clang fp contract(on)
  return x * y + z;
}

// For x below 128. Results below 2^-126 are 0, and NaN stays NaN.
GRPOJIT_INLINE Lanes fast_exp2(Lanes x) {
  constexpr float kRounder = 0x1.8p23F;
  const Lanes shifted = x + kRounder;
  const Lanes fraction = (x - (shifted - kRounder)) * kLn2;
  // Taylor's series of e^t for |t| <= ln 2 / 2 is within 6e-9 at this order.
  Lanes power = 1.0F / 5040;
  constexpr float kTerms[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
  for (const float term : kTerms) power = fma(power, fraction, term);
  const auto scale = bit_cast<Lanes>((bit_cast<Vector<u32>>(shifted) + 127U) << 23U);
  return x < -126.0F ? Lanes(0) : power * scale;
}

GRPOJIT_INLINE Lanes tanh(Lanes x) {
  const Lanes magnitude = __builtin_elementwise_abs(x);
  const Lanes decay = fast_exp2(magnitude * (-2 / kLn2));
  const Lanes far = (1.0F - decay) / (1.0F + decay);
  // Near 0 that cancels, so Taylor's series takes over.
  const Lanes square = x * x;
  Lanes series = 62.0F / 2835;
  constexpr float kTerms[] = {-17.0F / 315, 2.0F / 15, -1.0F / 3, 1};
  for (const float term : kTerms) series = fma(series, square, term);
  return magnitude < 0.25F ? x * series : (x < 0.0F ? -far : far);
}

GRPOJIT_INLINE Lanes widen(Lanes x, float /*type*/) { return x; }
GRPOJIT_INLINE Lanes widen(Vector<u16> bits, BFloat16 /*type*/) {
  return bit_cast<Lanes>(__builtin_convertvector(bits, Vector<u32>) << 16U);
}
GRPOJIT_INLINE Lanes widen(Vector<u16> bits, Float16 /*type*/) {
  return __builtin_convertvector(bit_cast<Vector<_Float16>>(bits), Lanes);
}

GRPOJIT_INLINE Lanes narrow(Lanes x, float /*type*/) { return x; }
GRPOJIT_INLINE Vector<u16> narrow(Lanes x, BFloat16 /*type*/) {
  const auto bits = bit_cast<Vector<u32>>(x);
  const Vector<u32> rounded = (bits + 0x7fffU + (bits >> 16U & 1U)) >> 16U;
  return __builtin_convertvector(x != x ? Vector<u32>(0x7fc0U) : rounded, Vector<u16>);
}
GRPOJIT_INLINE Vector<u16> narrow(Lanes x, Float16 /*type*/) {
  return bit_cast<Vector<u16>>(__builtin_convertvector(x, Vector<_Float16>));
}

// Lanes from `count` on are 0.
template <typename T>
GRPOJIT_INLINE Lanes load_lanes(const T* source, int count) {
  decltype(narrow(Lanes{}, T{})) raw = 0;
  __builtin_memcpy(&raw, source, count * sizeof(T));
  return widen(raw, T{});
}

template <typename T>
GRPOJIT_INLINE void store_lanes(T* destination, int count, Lanes values) {
  const auto raw = narrow(values, T{});
  __builtin_memcpy(destination, &raw, count * sizeof(T));
}

// Calls `visit(column, count)` across [begin, end), with a constant count except at the end.
template <typename Visit>
GRPOJIT_INLINE void for_each_lanes(int begin, int end, Visit visit) {
  for (; begin + kLanes <= end; begin += kLanes) [[clang::always_inline]]
    visit(begin, kLanes);
  if (begin < end) visit(begin, end - begin);
}

}  // namespace grpojit::kernel
