// From a row's filters to its cut: the last rank that may be drawn.
#pragma once

#include "templates/common/sampler/row.h"
#include "templates/common/sampler/select.h"

namespace grpojit::kernel {

// What the row's best id weighs. A whole row of such ids weighs at most 2^62.
constexpr float best_weight() {
  float weight = 0x1p62F;
  for (int ids = 1; ids < spec::kVocab; ids *= 2) weight /= 2;
  return weight;
}
inline constexpr float kBestWeight = best_weight();

// The mass of the ids up to the cut, where the best id's is 1. The blocks' masses must be theirs.
GRPOJIT_INLINE double kept_mass(const SampledRow& row, float best, Rank cut) {
  double mass = 0;
  row.for_each_kept_block(cut, [&](int /*block*/, BlockMass block) {
    mass += block.mass * row.power(block.maximum, best);
  });
  return row.team.sum(mass);
}

// Counts the ids up to the cut. With `reweigh`, it takes the others out of the blocks' masses.
GRPOJIT_INLINE int count_kept(const SampledRow& row, Rank cut, bool reweigh) {
  int count = 0;
  ThreadSum sum = 0;
  row.for_each_kept(
      cut,
      [&](int block, Rank /*rank*/, float y) {
        ++count;
        sum += row.power(y, row.masses[block].maximum);
      },
      [&](int block) {
        const float mass = group_sum(sum);
        if (reweigh && row.leads_group()) row.masses[block].mass = mass;
        sum = 0;
      });
  return row.team.sum(count);
}

// Narrows the cut to at most `count` ids.
GRPOJIT_INLINE Rank cut_to_count(const SampledRow& row, SelectRoom& room, float best, Rank cut,
                                 int count) {
  const Rank first = rank_of(best, 0);
  // The best `count` blocks hold that many ids, so none of a lower block is needed.
  if (count <= kColumnBlocks) {
    const Rank of_blocks =
        find_cut(row.team, room, first, cut, count, [&](RankRange range, auto visit) {
          row.for_each_kept_block(range.last, [&](int block, BlockMass /*mass*/) {
            if (range.holds(row.best_rank(block))) visit(row.best_rank(block), 1);
          });
        });
    cut = smaller(cut, rank_of(logit_of(of_blocks), -1));
  }
  return find_cut(row.team, room, first, cut, count, [&](RankRange range, auto visit) {
    row.for_each_kept(range, [&](Rank rank, float /*y*/) { visit(rank, 1); });
  });
}

// Keeps the ids that are at least `ratio` times as probable as the best.
GRPOJIT_INLINE Rank cut_to_ratio(const SampledRow& row, float best, Rank cut, float ratio) {
  return smaller(cut, cut_at(best + static_cast<double>(log2(ratio)) / row.transform.exponent));
}

// Keeps the fewest ids that have `share` of `mass`.
GRPOJIT_INLINE Rank cut_to_share(const SampledRow& row, SelectRoom& room, float best, Rank cut,
                                 float share, double mass) {
  // All the ids below this ratio together have less than the share that is left out.
  cut = cut_to_ratio(row, best, cut, static_cast<float>((1 - share) * mass / (2.0 * spec::kVocab)));
  // The float nearest to 0.8 is above it, and must still keep 8 of 10 equal ids.
  const auto goal = static_cast<u64>(share * (1 - 0x1p-24) * mass * kBestWeight) + 1;
  return find_cut(row.team, room, rank_of(best, 0), cut, goal, [&](RankRange range, auto visit) {
    row.for_each_kept(range, [&](Rank rank, float y) {
      visit(rank, static_cast<u64>(row.power(y, best) * kBestWeight));
    });
  });
}

// `mass` is that of all the ids up to `cut`.
GRPOJIT_INLINE Rank apply_filters(const SampledRow& row, SelectRoom& room,
                                  const RowFilters& filters, float best, Rank cut, double mass) {
  if (filters.top_k > 0) cut = cut_to_count(row, room, best, cut, filters.top_k);
  if (filters.top_k > 0 && filters.top_p < 1) {
    u64 weight = 0;
    row.for_each_kept(cut, [&](Rank /*rank*/, float y) {
      weight += static_cast<u64>(row.power(y, best) * kBestWeight);
    });
    mass = static_cast<double>(row.team.sum(weight)) / kBestWeight;
  }
  // Its cut depends on neither of the others, so taking it first only spares top-p some work.
  if (filters.min_p > 0) cut = cut_to_ratio(row, best, cut, filters.min_p);
  return filters.top_p < 1 ? cut_to_share(row, room, best, cut, filters.top_p, mass) : cut;
}

}  // namespace grpojit::kernel
