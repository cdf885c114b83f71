// A histogram of a range of ranks, to find the bin in which a running sum of weights reaches a
// goal. Weights are whole numbers, so the order in which threads add them changes nothing.
#pragma once

#include "templates/sampler/groups.h"
#include "templates/sampler/ranks.h"

namespace grpojit::kernel {

GRPOJIT_INLINE u64 weight_of(const Search& search, float y) {
  return static_cast<u64>(fast_exp2((y - search.best) * search.exponent) * search.scale);
}

// Cuts a range of ranks into at most kBins bins. Even steps of the rank always narrow the range,
// but near a logit of 0 they waste most bins, so a row's first histogram tries even steps of the
// logit.
class Bins {
 public:
  Bins(RankRange range, bool try_logits)
      : range_(range), shift_(larger(bit_width(range.last - range.first) - kBinBits, 0)) {
    const float high = logit_of(range.first);
    const float low = logit_of(range.last);
    const float scale = power_of_two_below((kBins - 2) / (high - low));
    if (!try_logits || !(scale >= 1 && larger(abs(high), abs(low)) * scale < 0x1p21F)) return;
    per_logit_ = scale;
    step_ = 1 / scale;
    top_step_ = step_of(high);
  }

  bool by_logit() const { return per_logit_ != 0; }
  int of_logit(float y) const { return top_step_ - step_of(y); }
  int of_rank(Rank rank) const { return static_cast<int>((rank - range_.first) >> shift_); }
  // No logit of the bin is above it.
  float ceiling_of(int bin) const { return (static_cast<float>(top_step_ - bin) + 0.5F) * step_; }
  RankRange range_of(int bin) const {
    return {bin == 0 ? range_.first : last_of(bin - 1) + 1, smaller(last_of(bin), range_.last)};
  }

 private:
  // The logit in steps, to the nearest. This rounds it without a conversion, which is slow.
  int step_of(float y) const {
    constexpr float kShift = 0x1.8p23F;
    return bit_cast<int>(fma(y, per_logit_, kShift)) - bit_cast<int>(kShift);
  }

  Rank last_of(int bin) const {
    if (!by_logit())
      return range_.first +
             smaller((static_cast<u64>(bin + 1) << shift_) - 1, range_.last - range_.first);
    const float edge = ceiling_of(bin + 1);
    return of_logit(edge) == bin ? cut_at(edge) : cut_above(edge);
  }

  RankRange range_;
  int shift_;
  float per_logit_ = 0;  // A power of two, so that the edges are exact. 0 for steps of the rank.
  float step_ = 0;
  int top_step_ = 0;
};

// Where a running sum reaches a goal.
struct Crossing {
  int bin;   // -1 if it never does.
  u64 rest;  // Of the goal, after the bins before.
};

// A team searches the running sum of `weight(bin)`.
template <typename Weight>
GRPOJIT_INLINE Crossing find_crossing(Team team, u64 goal, Weight weight) {
  constexpr int kEach = kBins / Team::kSize;
  GRPOJIT_TEAM_SHARED u64 by_group[kGroups];
  GRPOJIT_TEAM_SHARED Crossing found;
  u64 weights[kEach];
  u64 own = 0;
  for (int i = 0; i < kEach; ++i) own += weights[i] = weight(team.rank() * kEach + i);
  u64 sum = group_inclusive_sum(own);
  if (lane_of(team) == kGroupSize - 1) by_group[group_of(team)] = sum;
  team.sync();
  for (int group = 0; group < kGroups - 1; ++group)
    sum += group < group_of(team) ? by_group[group] : 0;
  if (team.rank() == Team::kSize - 1 && sum < goal) found = {-1, 0};
  if (sum - own < goal && sum >= goal) {
    sum -= own;
    for (int i = 0; i < kEach; sum += weights[i++]) {
      if (sum < goal) found = {team.rank() * kEach + i, goal - sum};
    }
  }
  team.sync();
  return found;
}

// A team's, in shared memory. That has no fast 64-bit addition, so a bin is two halves.
class Histogram {
 public:
  GRPOJIT_INLINE void clear(Team team) {
    for (int i = 0; i < kBins; i += Team::kSize) low_[i + team.rank()] = high_[i + team.rank()] = 0;
    team.sync();
  }

  // Gives what `add_high` must add after it. A thread can have several of these in flight.
  GRPOJIT_INLINE u32 add_low(int bin, u64 weight) {
    return (weight + static_cast<u32>(atomic_add(low_ + bin, static_cast<int>(weight)))) >> 32;
  }
  GRPOJIT_INLINE void add_high(int bin, u32 rest) {
    if (rest != 0) atomic_add(high_ + bin, static_cast<int>(rest));
  }

  u64 at(int bin) const {
    return u64{static_cast<u32>(high_[bin])} << 32 | static_cast<u32>(low_[bin]);
  }

 private:
  alignas(16) int low_[kBins];
  alignas(16) int high_[kBins];
};

}  // namespace grpojit::kernel
