// 16 bytes of a row of logits, in registers.
#pragma once

#include "templates/common/row_job.h"

namespace grpojit::kernel {

inline constexpr int kPack = kPackBytes / sizeof(Logit);

struct alignas(kPackBytes) Pack {
  u32 words[4];
};

GRPOJIT_INLINE int misalignment(const void* address) {
  return static_cast<int>(reinterpret_cast<u64>(address) % kPackBytes);
}

// A shifted load reads the two aligned packs around `address`, which is `shift` bytes into the
// first. That keeps each column in the same lane wherever its row starts.
template <bool kShifted>
GRPOJIT_INLINE Pack load_pack(const Logit* address, int shift) {
  if constexpr (!kShifted) return *reinterpret_cast<const Pack*>(address);
  const auto* aligned =
      reinterpret_cast<const Pack*>(reinterpret_cast<const char*>(address) - shift);
  const Pack low = aligned[0];
  const Pack high = aligned[1];
  u32 words[8] = {low.words[0],  low.words[1],  low.words[2],  low.words[3],
                  high.words[0], high.words[1], high.words[2], high.words[3]};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = (shift & 8) != 0 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = (shift & 4) != 0 ? words[i + 1] : words[i];
  Pack pack;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    pack.words[i] =
        sizeof(Logit) == 4 ? words[i] : __funnelshift_r(words[i], words[i + 1], shift * 8);
  }
  return pack;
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
