// Finds the rank at which a running sum of weights reaches a goal, with no sort: a radix select.
// Weights are whole numbers, so the order in which threads add them changes nothing.
#pragma once

#include "templates/common/sampler/ranks.h"
#include "templates/common/team.h"

namespace grpojit::kernel {

inline constexpr int kBinBits = 11;
inline constexpr int kBins = 1 << kBinBits;
// So few candidates are compared with each other directly.
inline constexpr int kShortList = larger(Team::kSize, 128);

struct SelectRoom {
  u64 bins[kBins];
  Rank ranks[kShortList];
  u64 weights[kShortList];
  int count;
  int bin;
  u64 before_bin;
};

// In two halves, since shared memory has no fast 64-bit addition.
GRPOJIT_INLINE void add_to_bin(u64& bin, u64 weight) {
  auto* halves = reinterpret_cast<int*>(&bin);
  const auto low = static_cast<u32>(weight);
  const auto old = static_cast<u32>(atomic_add(halves, static_cast<int>(low)));
  const u32 high = static_cast<u32>(weight >> 32) + (old + low < low ? 1 : 0);
  if (high != 0) atomic_add(halves + 1, static_cast<int>(high));
}

// Of values below 2^63, in pieces that a team can add as ints.
GRPOJIT_INLINE u64 sum_before(Team team, u64 value) {
  constexpr int kBits = 21;
  u64 sum = 0;
#pragma unroll 1
  for (int shift = 0; shift < 63; shift += kBits) {
    int total = 0;
    sum += static_cast<u64>(
               team.exclusive_sum(static_cast<int>(value >> shift & ((1 << kBits) - 1)), total))
           << shift;
  }
  return sum;
}

// Cuts the ranks [first, last] into at most kBins bins. Even steps of the rank always narrow the
// range, but near a logit of 0 they waste most bins, so the first pass tries even steps of the
// logit.
struct Bins {
  Rank first;
  Rank last;
  int shift = 0;
  float per_logit = 0;  // A power of two, so that the edges are exact. 0 for steps of the rank.
  float top = 0;

  Bins(Rank from, Rank to, bool by_logit) : first(from), last(to) {
    const float high = logit_of(first);
    const float low = logit_of(last);
    const float scale = bit_cast<float>(bit_cast<u32>((kBins - 2) / (high - low)) & 0x7f800000U);
    if (by_logit && scale >= 1 && larger(abs(high), abs(low)) * scale < 0x1p22F) {
      per_logit = scale;
      top = GRPOJIT_MATH(floorf)(high * scale);
      return;
    }
    while ((last - first) >> shift >= kBins) ++shift;
  }

  int of(Rank rank) const {
    if (per_logit == 0) return static_cast<int>((rank - first) >> shift);
    return static_cast<int>(top - GRPOJIT_MATH(floorf)(logit_of(rank) * per_logit));
  }
  Rank last_of(int bin) const {
    return smaller(last, per_logit == 0 ? first + (static_cast<u64>(bin + 1) << shift) - 1
                                        : rank_of((top - static_cast<float>(bin)) / per_logit, -1));
  }
  Bins within(int bin) const {
    return {bin == 0 ? first : last_of(bin - 1) + 1, last_of(bin), false};
  }
};

GRPOJIT_INLINE Rank cut_in_short_list(Team team, const SelectRoom& room, u64 goal, Rank otherwise) {
  Rank found = otherwise;
#pragma unroll 1
  for (int i = team.rank(); i < room.count; i += Team::kSize) {
    const Rank own = room.ranks[i];
    u64 reached = 0;
#pragma unroll 4
    for (int j = 0; j < room.count; ++j) reached += room.ranks[j] <= own ? room.weights[j] : 0;
    if (reached >= goal) found = smaller(found, own);
  }
  return team.minimum(found);
}

// Leaves in `room` the bin in which the sum reaches the goal, if it does.
GRPOJIT_INLINE void find_bin(Team team, SelectRoom& room, u64 goal) {
  constexpr int kEach = kBins / Team::kSize;
  const int begin = team.rank() * kEach;
  u64 own = 0;
  for (int bin = begin; bin < begin + kEach; ++bin) own += room.bins[bin];
  u64 before = sum_before(team, own);
  for (int bin = begin; bin < begin + kEach && before < goal; before += room.bins[bin++]) {
    if (before + room.bins[bin] < goal) continue;
    room.bin = bin;
    room.before_bin = before;
  }
  team.sync();
}

// The lowest rank from `first` on at which the weights add up to `goal`, which is above 0; or
// `last` if they never do. `for_each(range, visit)` calls `visit(rank, weight)` for each rank in
// the range.
template <typename ForEach>
GRPOJIT_INLINE Rank find_cut(Team team, SelectRoom& room, Rank first, Rank last, u64 goal,
                             ForEach for_each) {
#pragma unroll 1
  for (Bins bins(first, last, true);; bins = bins.within(room.bin)) {
    team.sync();
    for (int bin = team.rank(); bin < kBins; bin += Team::kSize) room.bins[bin] = 0;
    if (team.rank() == 0) {
      room.count = 0;
      room.bin = -1;
    }
    team.sync();
    bool is_short = true;
    for_each(RankRange(bins.first, bins.last), [&](Rank rank, u64 weight) {
      add_to_bin(room.bins[bins.of(rank)], weight);
      if (!is_short) return;
      const int slot = atomic_add(&room.count, 1);
      is_short = slot < kShortList;
      if (!is_short) return;
      room.ranks[slot] = rank;
      room.weights[slot] = weight;
    });
    team.sync();
    if (room.count <= kShortList) return cut_in_short_list(team, room, goal, last);
    find_bin(team, room, goal);
    if (room.bin < 0) return last;
    goal -= room.before_bin;
  }
}

}  // namespace grpojit::kernel
