// 16 bytes of a row of logits, in registers.
#pragma once

#include "templates/head/rows/row_job.h"

namespace grpojit::kernel {

inline constexpr int kPack = kPackBytes / sizeof(Logit);
// Whether every range of a row that a block takes is whole, aligned packs.
inline constexpr bool kWholePacks = spec::kAligned && spec::kVocab % kPack == 0;
inline constexpr int kLinePacks = 128 / kPackBytes;

struct alignas(kPackBytes) Pack {
  u32 words[4];
};

GRPOJIT_INLINE int misalignment(const void* address) {
  return static_cast<int>(reinterpret_cast<u64>(address) % kPackBytes);
}

// Reads the pack that starts kWords words and `bits` bits past an aligned one. That
// keeps each column in the same lane wherever its row starts.
template <int kWords>
GRPOJIT_INLINE Pack load_shifted_pack(const char* aligned, int bits) {
  const Pack around[2] = {reinterpret_cast<const Pack*>(aligned)[0],
                          reinterpret_cast<const Pack*>(aligned)[1]};
  const auto word = [&](int i) { return around[(kWords + i) / 4].words[(kWords + i) % 4]; };
  Pack pack;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    pack.words[i] = sizeof(Logit) == 4 ? word(i) : __funnelshift_r(word(i), word(i + 1), bits);
  return pack;
}

// Reads the pack at each `column(i)` of `row`; they are a whole number of packs apart. If
// kShifted, they need not be aligned, and up to a pack on either side is touched.
template <bool kShifted, int kCount, typename Column>
GRPOJIT_INLINE void load_packs(const Logit* row, Column column, Pack (&packs)[kCount]) {
  const auto load_each = [&](auto load) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      packs[i] = load(reinterpret_cast<const char*>(row + column(i)));
  };
  if constexpr (!kShifted) {
    load_each([](const char* address) { return *reinterpret_cast<const Pack*>(address); });
  } else {
    // One branch for all of them, since registers cannot be indexed.
    const int shift = misalignment(row + column(0));
    const int bits = shift % 4 * 8;
    if (shift < 4)
      return load_each([&](const char* at) { return load_shifted_pack<0>(at - shift, bits); });
    if (shift < 8)
      return load_each([&](const char* at) { return load_shifted_pack<1>(at - shift, bits); });
    if (shift < 12)
      return load_each([&](const char* at) { return load_shifted_pack<2>(at - shift, bits); });
    load_each([&](const char* at) { return load_shifted_pack<3>(at - shift, bits); });
  }
}

GRPOJIT_INLINE float element_of(const Pack& pack, int i, float /*type*/) {
  return __uint_as_float(pack.words[i]);
}
GRPOJIT_INLINE float element_of(const Pack& pack, int i, BFloat16 /*type*/) {
  const u32 word = pack.words[i / 2];
  return __uint_as_float(i % 2 == 0 ? word << 16 : word & 0xffff0000U);
}
GRPOJIT_INLINE float element_of(const Pack& pack, int i, Float16 /*type*/) {
  return to_float(Float16{static_cast<u16>(pack.words[i / 2] >> (i % 2 * 16))});
}

// The larger of each element of two words.
GRPOJIT_INLINE u32 word_max(u32 a, u32 b, float /*type*/) {
  return __float_as_uint(at_least(__uint_as_float(a), __uint_as_float(b)));
}
GRPOJIT_INLINE u32 word_max(u32 a, u32 b, BFloat16 /*type*/) {
  asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
GRPOJIT_INLINE u32 word_max(u32 a, u32 b, Float16 /*type*/) {
  asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

GRPOJIT_INLINE u32 minus_infinity_word(float /*type*/) { return 0xff800000U; }
GRPOJIT_INLINE u32 minus_infinity_word(BFloat16 /*type*/) { return 0xff80ff80U; }
GRPOJIT_INLINE u32 minus_infinity_word(Float16 /*type*/) { return 0xfc00fc00U; }

// The first `count` elements at `address`, then -inf.
GRPOJIT_INLINE Pack load_partial_pack(const Logit* address, int count) {
  const u32 filler = minus_infinity_word(Logit{});
  Pack pack;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (sizeof(Logit) == 4) {
      pack.words[i] = i < count ? reinterpret_cast<const u32*>(address)[i] : filler;
    } else {
      const auto* halves = reinterpret_cast<const u16*>(address);
      const u32 low = 2 * i < count ? halves[2 * i] : filler >> 16;
      const u32 high = 2 * i + 1 < count ? halves[2 * i + 1] : filler >> 16;
      pack.words[i] = low | high << 16;
    }
  }
  return pack;
}

// `address` is aligned to the bytes that are stored.
template <typename T>
GRPOJIT_INLINE void store_pack(T* address, const float (&values)[kPack]) {
  constexpr int kWords = kPack * sizeof(T) / 4;
  u32 words[4];
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    if constexpr (sizeof(T) == 4) {
      words[i] = __float_as_uint(values[i]);
    } else {
      words[i] = round_pair(values[2 * i], values[2 * i + 1], T{});
    }
  }
  if constexpr (kWords == 4) {
    __stcs(reinterpret_cast<uint4*>(address), make_uint4(words[0], words[1], words[2], words[3]));
  } else {
    __stcs(reinterpret_cast<uint2*>(address), make_uint2(words[0], words[1]));
  }
}

}  // namespace grpojit::kernel
