// Sums over the ids that a row keeps.
#pragma once

#include "templates/sampler/select.h"
#include "templates/sampler/survey.h"
// The order matters: on the CPU, softmax.h must first see the vector overloads.
#include "templates/head/sparse/exact_sums.h"

namespace grpojit::kernel {

struct KeptSums {
  PartialSums others;  // Less the target.
  int size;            // With it.
};

// Of every thread's share. The sums are exact, so their order changes no bit.
GRPOJIT_INLINE KeptSums add_shares(Team team, float maximum, ExactSums own, int size) {
  GRPOJIT_TEAM_SHARED double sums[kGroups];
  GRPOJIT_TEAM_SHARED double weighted[kGroups];
  GRPOJIT_TEAM_SHARED int sizes[kGroups];
  sums[group_of(team)] = group_sum(own.sum);
  weighted[group_of(team)] = group_sum(own.weighted);
  sizes[group_of(team)] = group_sum(size);
  team.sync();
  own = {};
  size = 0;
  for (int group = 0; group < kGroups; ++group) {
    own = {own.sum + sums[group], own.weighted + weighted[group]};
    size += sizes[group];
  }
  team.sync();
  return {{maximum, static_cast<float>(own.sum), static_cast<float>(own.weighted)}, size};
}

// As `logprobs` sums a support. `maximum` is that of the ids other than `target`.
GRPOJIT_OUTLINE KeptSums sum_kept(SampledRow row, const ShortList& list, Kept kept, int target,
                                  float maximum) {
  ExactSums own;
  int size = 0;
  const auto add = [&](Rank rank) {
    ++size;
    if (id_of(rank) != target) own.add((logit_of(rank) - maximum) * row.transform.exponent);
  };
  if (kept.is_short) {
    list.for_each_in(row.team, kept.range(), add);
  } else {
    row.for_each_in(kept.range(), add);
  }
  return add_shares(row.team, maximum, own, size);
}

// The highest logit among the kept ids other than `target`.
GRPOJIT_INLINE float highest_other(const SampledRow& row, const Kept& kept, int target) {
  if (row.at(target) < kept.best) return kept.best;
  const int own_block = target / kScoreBlockColumns;
  float highest = -kLargestFloat;
  row.for_each_kept_block(kept.cut, [&](int block, BlockMass of) {
    if (block != own_block) highest = at_least(of.maximum, highest);
  });
  row.for_each_kept_in(own_block, kept.cut, [&](int id, float y) {
    if (id != target) highest = at_least(y, highest);
  });
  return logit_of(lowest_rank(row.team, rank_of(highest, 0)));
}

}  // namespace grpojit::kernel
