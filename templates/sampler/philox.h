// The sampler's noise: Philox4x32-10 (Salmon et al., 2011), keyed by a row's seed.
#pragma once

#include "templates/device/portability.h"

namespace grpojit::kernel {

// The first two words of the result.
GRPOJIT_INLINE u64 philox(u64 key, u64 counter_low, u64 counter_high) {
  u32 words[4] = {static_cast<u32>(counter_low), static_cast<u32>(counter_low >> 32),
                  static_cast<u32>(counter_high), static_cast<u32>(counter_high >> 32)};
#pragma unroll
  for (u32 round = 0; round < 10; ++round) {
    const u64 first = u64{0xd2511f53U} * words[0];
    const u64 second = u64{0xcd9e8d57U} * words[2];
    words[0] =
        static_cast<u32>(second >> 32) ^ words[1] ^ (static_cast<u32>(key) + round * 0x9e3779b9U);
    words[1] = static_cast<u32>(second);
    words[2] = static_cast<u32>(first >> 32) ^ words[3] ^
               (static_cast<u32>(key >> 32) + round * 0xbb67ae85U);
    words[3] = static_cast<u32>(first);
  }
  return u64{words[1]} << 32 | words[0];
}

struct Noise {
  u64 seed;
  u64 position;

  enum Of : u64 { kBlock = 0, kId = 1 };

  // In base 2: the highest sum of a log2-weight and this is a draw by those weights. An improbable
  // candidate wins through a small uniform number, and a float keeps all the digits of those.
  float gumbel(Of what, int index) const {
    const u64 bits = philox(seed, u64{what} << 32 | static_cast<u32>(index), position);
    const float uniform = smaller(static_cast<float>(bits | 1) * 0x1p-64F, 1 - 0x1p-24F);
    return -log2(-log1p(-uniform));
  }
};

}  // namespace grpojit::kernel
