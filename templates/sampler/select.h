// How one team finds the rank at which a running sum of weights reaches a goal, with no sort: a
// radix select. Histograms of the row narrow the range until its ids fit a short list, which is
// then searched likewise.
#pragma once

#include "templates/sampler/histogram.h"
#include "templates/sampler/row.h"

namespace grpojit::kernel {

// Ranks in no order.
struct ShortList {
  Rank ranks[kShortList];
  int length;

  // The team calls `visit(rank)` for those in the range.
  template <typename Visit>
  GRPOJIT_INLINE void for_each_in(Team team, RankRange range, Visit visit) const {
#pragma unroll 1
    for (int i = team.rank(); i < length; i += Team::kSize) {
      if (range.holds(ranks[i])) visit(ranks[i]);
    }
  }

  // With `rank(i)` for each i below `count`, which is at most kShortList.
  template <typename Source>
  GRPOJIT_INLINE void fill(Team team, int count, Source rank) {
    team.sync();
#pragma unroll 4
    for (int i = team.rank(); i < count; i += Team::kSize) ranks[i] = rank(i);
    if (team.rank() == 0) length = count;
    team.sync();
  }
};

// In shared memory.
struct SelectRoom {
  Histogram histogram;
  ShortList list;
};

// Copies the row's ranks in the range to `ranks`, and counts them in `count`, which is in shared
// memory. Gives whether they fit.
GRPOJIT_OUTLINE bool gather(SampledRow row, RankRange range, Rank* ranks, int capacity,
                            int& count) {
  row.team.sync();
  if (row.team.rank() == 0) count = 0;
  row.team.sync();
  row.for_each_in(range, [&](Rank rank) {
    if (const int place = atomic_add(&count, 1); place < capacity) ranks[place] = rank;
  });
  row.team.sync();
  return count <= capacity;
}

GRPOJIT_INLINE bool gather(const SampledRow& row, RankRange range, ShortList& list) {
  return gather(row, range, list.ranks, kShortList, list.length);
}

// Narrows the search to the bin in which the weights reach the goal, if they do.
// `for_each(visit)` calls `visit(rank)` for each rank in its range.
template <typename ForEach>
GRPOJIT_INLINE bool narrow(Team team, Histogram& histogram, Search& search, bool try_logits,
                           ForEach for_each) {
  const Bins bins(search.range, try_logits);
  histogram.clear(team);
  for_each([&](Rank rank) {
    const float y = logit_of(rank);
    const int bin = bins.by_logit() ? bins.of_logit(y) : bins.of_rank(rank);
    histogram.add_high(bin, histogram.add_low(bin, weight_of(search, y)));
  });
  team.sync();
  const Crossing crossing =
      find_crossing(team, search.goal, [&](int bin) { return histogram.at(bin); });
  if (crossing.bin < 0) return false;
  search.range = bins.range_of(crossing.bin);
  search.goal = crossing.rest;
  return true;
}

// The rank in the short list that reaches the goal, or else kNoRank. Some of the list is in the
// range.
GRPOJIT_OUTLINE Rank search_short_list(Team team, SelectRoom& room, Search search) {
  const auto for_each = [&](auto visit) { room.list.for_each_in(team, search.range, visit); };
#pragma unroll 1
  for (bool reached = false;; reached = true) {
    // Fitting the range to the ranks that occur saves rounds, above all among equal logits.
    RankRange fitted{kNoRank, 0};
    for_each([&](Rank rank) { fitted = {smaller(fitted.first, rank), larger(fitted.last, rank)}; });
    search.range = {lowest_rank(team, fitted.first), ~lowest_rank(team, ~fitted.last)};
    if (reached && search.range.first == search.range.last) return search.range.last;
    if (!narrow(team, room.histogram, search, /*try_logits=*/false, for_each)) return kNoRank;
  }
}

// The rank of the row that reaches the goal, or else kNoRank.
GRPOJIT_OUTLINE Rank search_row(SampledRow row, SelectRoom& room, Search search) {
#pragma unroll 1
  for (bool is_first = true; is_first || !gather(row, search.range, room.list); is_first = false) {
    if (!narrow(row.team, room.histogram, search, /*try_logits=*/is_first,
                [&](auto visit) { row.for_each_in(search.range, visit); }))
      return kNoRank;
  }
  return search_short_list(row.team, room, search);
}

// A cut that keeps at least the best `count` ids, and usually not many more. Each block's maximum
// is an id, so none below the best `count` maxima is needed.
GRPOJIT_INLINE Rank bound_by_maxima(const SampledRow& row, SelectRoom& room, int count) {
  constexpr int kMaxima = smaller(kColumnBlocks, kShortList);
  if (count > kMaxima) return kNoRank;
  room.list.fill(row.team, kMaxima, [&](int block) { return row.best_rank(block); });
  return cut_at(
      logit_of(search_short_list(row.team, room, {{0, kNoRank}, static_cast<u64>(count)})));
}

}  // namespace grpojit::kernel
