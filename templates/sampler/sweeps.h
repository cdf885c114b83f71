// Two sweeps, in which many teams share a long row, do the work of top-p that grows with the row.
//
// The first builds a histogram of the probabilities by logit. That gives the boundary: the bin in
// which their running sum reaches p. The second sums the ids before the boundary, and lists those
// within it, among which the draw then finds the exact cut. It also lists the leaders, the best few
// ids, which often are the whole support. A row whose cut is known takes only the sums.
#pragma once

#include "templates/sampler/histogram.h"
#include "templates/sampler/slices.h"
#include "templates/sampler/survey.h"

namespace grpojit::kernel {

// One block takes one row.
GRPOJIT_KERNEL(plan_sweeps, DrawArgs) {
  const SampledRow row(args, team, team.block());
  const RowFilters filters(args.filters, row.token);
  SweptRow swept{survey_row(row, filters)};
  const Survey& survey = swept.survey;
  // Under top-k, the blocks' maxima leave the draw little to read.
  if (fault_of(survey, filters) == Fault::kNone && !keeps_only_best(survey, filters) &&
      filters.top_k == 0 && needs_sums(args, survey)) {
    Kept kept{logit_of(survey.top)};
    if (filters.min_p > 0) kept.cut = cut_to_ratio(row, kept, filters.min_p);
    if (filters.top_p < 1) {
      swept.search = search_for_share(row, kept, filters.top_p, survey.mass);
      if (Bins(swept.search.range, /*try_logits=*/true).by_logit()) swept.sweep = Sweep::kNucleus;
    } else {
      swept.search = {kept.range(), 0, kept.best, row.transform.exponent};
      swept.sweep = Sweep::kSums;
    }
  }
  if (team.rank() == 0) args.room.swept[row.index] = swept;
  if (swept.sweep != Sweep::kNucleus) return;
  for (int i = 0; i < kBins; i += Team::kSize)
    args.room.swept_lists[row.index].bins[i + team.rank()] = 0;
}

// One block takes one slice of a row.
GRPOJIT_KERNEL(sweep_histogram, DrawArgs) {
  GRPOJIT_TEAM_SHARED Histogram histogram;
  const SweptRow& swept = args.room.swept[row_of_slice(team)];
  const Search search = swept.search;
  if (swept.sweep != Sweep::kNucleus) return;
  const SampledRow row(args, team, row_of_slice(team));
  const SliceShare share(row);
  const Bins bins(search.range, /*try_logits=*/true);
  // Without top-k, no cut so far parts equal logits.
  const float least = logit_of(search.range.last);
  histogram.clear(team);
  share.for_each(row, [&](int /*block*/, const BlockLogits& block) {
    for (const auto& logits : block.values) {
      u32 rests[kRun];
      // An id out of the range adds 0 to some bin, which costs less than a branch.
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const bool counts = logits[i] >= least;
        rests[i] = histogram.add_low(counts ? bins.of_logit(logits[i]) : lane_of(team),
                                     weight_of(search, counts ? logits[i] : -infinity()));
      }
#pragma unroll
      for (int i = 0; i < kRun; ++i) histogram.add_high(bins.of_logit(logits[i]), rests[i]);
    }
  });
  team.sync();
  for (int i = 0; i < kBins; i += Team::kSize) {
    if (const u64 weight = histogram.at(i + team.rank()); weight != 0)
      atomic_add(args.room.swept_lists[row.index].bins + i + team.rank(), weight);
  }
}

// How the second sweep parts a row, by the least logit of each part. NaN stands for an empty one.
struct Parts {
  float summed;
  float boundary = not_a_number();  // Up to `summed`.
  float leaders = not_a_number();
};

// Each team of the row finds the same, and the first records it.
GRPOJIT_INLINE Parts part_by_histogram(const DrawArgs& args, Team team, const Search& search) {
  const u64* weights = args.room.swept_lists[row_of_slice(team)].bins;
  const Bins bins(search.range, /*try_logits=*/true);
  const Crossing crossing = find_crossing(team, search.goal, [&](int bin) { return weights[bin]; });
  if (crossing.bin < 0) return {logit_of(search.range.last)};

  // A bin's weight over the most that one of its ids weighs is a little under their number.
  constexpr int kLeastLeaders = 128;
  constexpr int kUnit = 256;
  const Crossing enough =
      find_crossing(team, u64{kUnit} * larger(args.listed_ids, kLeastLeaders), [&](int bin) {
        const float rise = (search.best - bins.ceiling_of(bin)) * search.exponent;
        return bin > crossing.bin ? 0
                                  : static_cast<u64>(static_cast<float>(weights[bin]) *
                                                     fast_exp2(rise) * (kUnit / search.scale));
      });
  const RankRange boundary = bins.range_of(crossing.bin);
  const Rank last_leader = enough.bin < 0 ? boundary.last : bins.range_of(enough.bin).last;
  if (slice_of(team) == 0 && team.rank() == 0) {
    SweptRow& swept = args.room.swept[row_of_slice(team)];
    swept.boundary = boundary;
    swept.boundary_goal = crossing.rest;
    swept.last_leader = last_leader;
  }
  return {crossing.bin == 0 ? infinity() : logit_of(boundary.first - 1), logit_of(boundary.last),
          logit_of(last_leader)};
}

// `marks` has a bit for each of the thread's ids in the slice, from its run `first_run` on.
GRPOJIT_INLINE void append(const SampledRow& row, int first_run, u32 marks, Rank* list,
                           int capacity, int& count) {
  if (marks == 0) return;
  int place = atomic_add(&count, bit_count(marks));
#pragma unroll 1
  for (; marks != 0 && place < capacity; marks &= marks - 1) {
    const int bit = lowest_bit(marks);
    const int id =
        run_column(first_block_of_group(row.team), first_run + bit / kRun, lane_of(row.team)) +
        bit % kRun;
    list[place++] = rank_of(row.capped_logit(row.logits[id]), id);
  }
}

// One block takes one slice of a row.
GRPOJIT_KERNEL(sweep_sums, DrawArgs) {
  SweptRow& swept = args.room.swept[row_of_slice(team)];
  const Search search = swept.search;
  const Sweep sweep = swept.sweep;
  if (sweep == Sweep::kNone) return;
  const SampledRow row(args, team, row_of_slice(team));
  const SliceShare share(row);
  const Parts parts = sweep == Sweep::kNucleus ? part_by_histogram(args, team, search)
                                               : Parts{logit_of(search.range.last)};
  SweptLists& lists = args.room.swept_lists[row.index];
  ThreadSum sum = 0;
  ThreadSum weighted = 0;
  int count = 0;
  // A thread marks the ids of several runs, and then asks once for their places in each list.
  constexpr int kRunsPerWord = 32 / kRun;
  u32 in_boundary = 0;
  u32 leading = 0;
  int runs = 0;
  share.for_each(row, [&](int /*block*/, const BlockLogits& block) {
    for (const auto& logits : block.values) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const float y = logits[i];
        const u32 bit = 1U << (runs % kRunsPerWord * kRun + i);
        const float v = (y - search.best) * search.exponent;
        const float power = fast_exp2(v);
        if (y >= parts.summed) {
          sum += power;
          weighted += power * at_least(v, kExponentFloor);
          ++count;
        }
        if (y >= parts.boundary && !(y >= parts.summed)) in_boundary |= bit;
        if (y >= parts.leaders) leading |= bit;
      }
      if (++runs % kRunsPerWord != 0) continue;
      append(row, runs - kRunsPerWord, in_boundary, lists.boundary, kShortList,
             swept.boundary_count);
      append(row, runs - kRunsPerWord, leading, lists.leaders, kMostLeaders, swept.leader_count);
      in_boundary = leading = 0;
    }
  });
  const SweptSums sums{static_cast<float>(group_sum(sum)), static_cast<float>(group_sum(weighted)),
                       group_sum(count)};
  if (lane_of(team) == 0) args.room.swept_sums[i64{team.block()} * kGroups + group_of(team)] = sums;
}

}  // namespace grpojit::kernel
