// From a row's filters to its cut: the last rank that may be drawn.
#pragma once

#include "templates/sampler/kept.h"
#include "templates/sampler/slices.h"

namespace grpojit::kernel {

// Ends `kept` where the search does.
GRPOJIT_INLINE void cut_by_search(const SampledRow& row, SelectRoom& room, Kept& kept,
                                  const Search& search) {
  kept.cut = smaller(search.range.last, kept.is_short ? search_short_list(row.team, room, search)
                                                      : search_row(row, room, search));
}

// For a row that was not swept. `mass` is that of the whole row.
GRPOJIT_INLINE void apply_filters(const SampledRow& row, SelectRoom& room,
                                  const RowFilters& filters, Kept& kept, double mass) {
  if (filters.top_k > 0) {
    if (const Rank bound = bound_by_maxima(row, room, filters.top_k); bound < kept.cut) {
      kept.cut = bound;
      kept.is_short = gather(row, kept.range(), room.list);
    }
    cut_by_search(row, room, kept, {kept.range(), static_cast<u64>(filters.top_k)});
    if (filters.top_p < 1)
      mass = sum_kept(row, room.list, kept, /*target=*/-1, kept.best).others.sum;
  }
  // Its cut depends on neither of the others, so taking it early only spares top-p some work.
  if (filters.min_p > 0) kept.cut = cut_to_ratio(row, kept, filters.min_p);
  if (filters.top_p < 1)
    cut_by_search(row, room, kept, search_for_share(row, kept, filters.top_p, mass));
}

// Whether the sweeps took the row, and had room for its boundary.
GRPOJIT_INLINE bool is_settled(const SweptRow& swept) {
  return swept.sweep != Sweep::kNone && swept.boundary_count <= kShortList;
}

// Finds the cut of a settled row, and gives the sums over all the ids that it keeps.
GRPOJIT_INLINE KeptSums finish_sweeps(const DrawArgs& args, const SampledRow& row,
                                      const SweptRow& swept, SelectRoom& room, Kept& kept) {
  const Team team = row.team;
  ExactSums own;
  int size = 0;
  constexpr int kShares = kSlices * kGroups;
#pragma unroll 1
  for (int i = team.rank(); i < kShares; i += Team::kSize) {
    const SweptSums share = args.room.swept_sums[i64{row.index} * kShares + i];
    own.sum += exactly_addable(share.sum);
    own.weighted += exactly_addable(share.weighted);
    size += share.count;
  }
  Search search = swept.search;
  kept.cut = search.range.last;
  if (swept.boundary_goal > 0) {
    const Rank* boundary = args.room.swept_lists[row.index].boundary;
    room.list.fill(team, swept.boundary_count, [&](int i) { return boundary[i]; });
    search.range = swept.boundary;
    search.goal = swept.boundary_goal;
    kept.cut = smaller(search.range.last, search_short_list(team, room, search));
    room.list.for_each_in(team, kept.range(), [&](Rank rank) {
      own.add((logit_of(rank) - kept.best) * row.transform.exponent);
      ++size;
    });
  }
  return add_shares(team, kept.best, own, size);
}

// Puts a settled row's leaders in the short list, if they are of use. Gives how many of the row's
// best ids it then holds.
GRPOJIT_INLINE int load_leaders(const DrawArgs& args, const SampledRow& row, const SweptRow& swept,
                                ShortList& list, Kept& kept) {
  if (swept.boundary_goal == 0 || swept.leader_count > kMostLeaders) return 0;
  kept.is_short = kept.cut <= swept.last_leader;
  if (!kept.is_short && args.listed_ids == 0) return 0;
  const Rank* leaders = args.room.swept_lists[row.index].leaders;
  list.fill(row.team, swept.leader_count, [&](int i) { return leaders[i]; });
  return swept.leader_count;
}

}  // namespace grpojit::kernel
