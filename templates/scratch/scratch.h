// Makes the tuner's inputs, and sums up its outputs so that no copy of them has to be kept.
#pragma once

#include "templates/device/team.h"
#include "templates/scratch/args.h"

namespace grpojit::kernel {

// SplitMix64's finaliser, of a value and its place.
GRPOJIT_INLINE u64 scramble(u64 value, i64 index) {
  u64 x = value + static_cast<u64>(index + 1) * 0x9e3779b97f4a7c15ULL;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ x >> 27) * 0x94d049bb133111ebULL;
  return x ^ x >> 31;
}

template <typename Visit>
GRPOJIT_INLINE void for_each_in_share(Team team, i64 count, Visit visit) {
  const i64 share = round_up<i64>(ceil_div<i64>(count, kScratchBlocks), Team::kSize);
  const i64 end = smaller((team.block() + 1) * share, count);
#pragma unroll 2
  for (i64 i = team.block() * share + team.rank(); i < end; i += Team::kSize) visit(i);
}

GRPOJIT_KERNEL(fill_scratch, FillArgs) {
  for_each_in_share(team, args.count, [&](i64 i) {
    const float uniform =
        static_cast<float>(static_cast<u32>(scramble(args.seed, i) >> 40)) * 0x1p-24F;
    const float value = args.low + uniform * (args.high - args.low);
    if (args.element == Element::kF32) reinterpret_cast<float*>(args.data)[i] = value;
    if (args.element == Element::kBF16) assign(reinterpret_cast<BFloat16*>(args.data)[i], value);
    if (args.element == Element::kF16) assign(reinterpret_cast<Float16*>(args.data)[i], value);
    if (args.element == Element::kI32)
      reinterpret_cast<int*>(args.data)[i] = static_cast<int>(value);
  });
}

GRPOJIT_KERNEL(hash_scratch, HashArgs) {
  u64 hash = 0;
  for_each_in_share(team, args.count, [&](i64 i) { hash += scramble(args.words[i], i); });
  hash = team.sum(hash);
  if (team.rank() == 0) args.hashes[team.block()] = hash;
}

}  // namespace grpojit::kernel
