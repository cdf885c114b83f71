// A group is the part of a team that takes one block of columns at a time: a warp on a GPU, and the
// one thread on the CPU.
#pragma once

#include "templates/device/team.h"
#include "templates/sampler/args.h"

namespace grpojit::kernel {

#ifdef __CUDA_ARCH__
inline constexpr int kGroupSize = kWarpSize;
using ThreadSum = float;
GRPOJIT_INLINE float group_max(float value) { return warp_max(value); }
template <typename T>
GRPOJIT_INLINE T group_sum(T value) {
  return warp_sum(value);
}
// A bit for each thread of the group.
GRPOJIT_INLINE u32 group_ballot(bool value) { return __ballot_sync(kAllLanes, value); }
GRPOJIT_INLINE u64 group_inclusive_sum(u64 value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const u64 below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += below;
  }
  return value;
}
GRPOJIT_INLINE Rank group_lowest_rank(Rank rank) {
  const u32 high = __reduce_min_sync(kAllLanes, static_cast<u32>(rank >> 32));
  const u32 low = rank >> 32 == high ? static_cast<u32>(rank) : ~0U;
  return u64{high} << 32 | __reduce_min_sync(kAllLanes, low);
}
GRPOJIT_INLINE void atomic_add(u64* address, u64 value) { atomicAdd(address, value); }
GRPOJIT_INLINE int lowest_bit(u32 bits) { return __ffs(static_cast<int>(bits)) - 1; }
GRPOJIT_INLINE int bit_count(u32 bits) { return __popc(bits); }
GRPOJIT_INLINE int bit_width(u64 bits) { return 64 - __clzll(static_cast<i64>(bits)); }
#else
inline constexpr int kGroupSize = 1;
using ThreadSum = double;  // Of a whole block, over which a float's errors would add up.
GRPOJIT_INLINE float group_max(float value) { return value; }
template <typename T>
GRPOJIT_INLINE T group_sum(T value) {
  return value;
}
GRPOJIT_INLINE u32 group_ballot(bool value) { return value ? 1 : 0; }
GRPOJIT_INLINE u64 group_inclusive_sum(u64 value) { return value; }
GRPOJIT_INLINE Rank group_lowest_rank(Rank rank) { return rank; }
GRPOJIT_INLINE void atomic_add(u64* address, u64 value) {
  __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}
GRPOJIT_INLINE int lowest_bit(u32 bits) { return __builtin_ctz(bits); }
GRPOJIT_INLINE int bit_count(u32 bits) { return __builtin_popcount(bits); }
GRPOJIT_INLINE int bit_width(u64 bits) { return bits == 0 ? 0 : 64 - __builtin_clzll(bits); }
#endif
inline constexpr int kGroups = Team::kSize / kGroupSize;

GRPOJIT_INLINE int group_of(Team team) { return static_cast<u32>(team.rank()) / kGroupSize; }
GRPOJIT_INLINE int lane_of(Team team) { return static_cast<u32>(team.rank()) % kGroupSize; }

// `Team::minimum`, with a warp's reductions in hardware.
GRPOJIT_INLINE Rank lowest_rank(Team team, Rank rank) {
  GRPOJIT_TEAM_SHARED Rank by_group[kGroups];
  by_group[group_of(team)] = group_lowest_rank(rank);
  team.sync();
  rank = group_lowest_rank(by_group[team.rank() % kGroups]);
  team.sync();
  return rank;
}

}  // namespace grpojit::kernel
