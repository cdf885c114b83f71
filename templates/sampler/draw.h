// Draws a token for each row, and writes all the outputs that need no other kernel.
#pragma once

#include "templates/device/team_algorithms.h"
#include "templates/sampler/filters.h"
#include "templates/sampler/gumbel.h"
#include "templates/sampler/whole_row.h"

namespace grpojit::kernel {

// Puts the best `count` of the short list in order in `ranks`.
GRPOJIT_INLINE void sort_best(Team team, ShortList& list, int count, Rank* ranks) {
  // Counting the lower ranks takes more steps than a sort, but no barriers.
  constexpr int kMostCounted = 512;
  const int length = list.length;
  if (length > kMostCounted) sort(team, list.ranks, length);
#pragma unroll 1
  for (int i = team.rank(); i < length; i += Team::kSize) {
    const Rank own = list.ranks[i];
    int place = i;
    if (length <= kMostCounted) {
      place = 0;
#pragma unroll 8
      for (int j = 0; j < length; ++j) place += list.ranks[j] < own ? 1 : 0;
    }
    if (place < count) ranks[place] = own;
  }
  team.sync();
}

// Puts the best `count` of the `size` kept ids in order in `ranks`. With `has_them`, they are in
// the short list.
GRPOJIT_INLINE void list_best(const SampledRow& row, SelectRoom& room, Kept kept, int size,
                              int count, bool has_them, Rank* ranks) {
  if (!has_them) {
    if (count < size) kept.cut = smaller(kept.cut, bound_by_maxima(row, room, count));
    has_them = gather(row, kept.range(), room.list);
  }
  if (has_them) return sort_best(row.team, room.list, count, ranks);
  kept.cut = search_row(row, room, {kept.range(), static_cast<u64>(count)});
  gather(row, kept.range(), ranks, count, room.list.length);
  sort(row.team, ranks, count);
}

GRPOJIT_INLINE Rank* listed_ranks(const DrawArgs& args, const SampledRow& row) {
  return args.room.ranks + i64{row.index} * args.listed_ids;
}

// Writes the outputs, except for statistics that a later kernel computes.
GRPOJIT_INLINE void publish_ids(const DrawArgs& args, const SampledRow& row, int target,
                                DrawnRow drawn, int size, float log2_mass) {
  const Rank* ranks = listed_ranks(args, row);
  const Team team = row.team;
  const SampleOutputs& out = args.samples;
  Token token = row.token;
  token.target = target;
  const auto write_ids = [&](const ListOutput& list, bool is_cut) {
#pragma unroll 1
    for (int i = team.rank(); i < list.width; i += Team::kSize) {
      const int id = i < drawn.listed ? id_of(ranks[i]) : -1;
      write_index(list_element(list, token, i), list.field.rows.element,
                  is_cut && i == list.width - 1 ? kWholeVocabulary : id);
    }
  };
  write_ids(out.support_ids, size > out.support_ids.width);
  write_ids(out.top_ids, false);
#pragma unroll 1
  for (int i = team.rank(); i < out.top_logprobs.width; i += Team::kSize) {
    *reinterpret_cast<float*>(list_element(out.top_logprobs, token, i)) =
        i < drawn.listed
            ? ((logit_of(ranks[i]) - logit_of(ranks[0])) * row.transform.exponent - log2_mass) *
                  kLn2
            : -infinity();
  }
  team.sync();
  if (team.rank() != 0) return;
  write_index(out.token_ids.at(token.sequence, token.position), out.token_ids.element,
              token.target);
  if (out.support_sizes.data != nullptr)
    write_index(out.support_sizes.at(token.sequence, token.position), out.support_sizes.element,
                size);
  args.batch.tokens[args.first_row + row.index] = token;
  args.room.draws[row.index] = drawn;
  if (drawn.scoring == Scoring::kKnown) publish_draw(args, token, drawn.place, drawn.statistics);
}

// A faulty row gets the id 0 and NaN.
GRPOJIT_INLINE void refuse_row(const DrawArgs& args, const SampledRow& row, Fault fault) {
  if (row.team.rank() == 0) report_fault(args.status, fault, args.first_row + row.index);
  publish_ids(args, row, 0, {{not_a_number(), not_a_number()}, Scoring::kKnown, 0, -1}, 0, 0);
}

// For a row that keeps one id, the best of the block that `top` names.
GRPOJIT_INLINE void take_best(const DrawArgs& args, const SampledRow& row, Rank top) {
  const float best = logit_of(top);
  Rank own = kNoRank;
  row.for_each_kept_in(id_of(top) / kScoreBlockColumns, cut_at(best),
                       [&](int id, float y) { own = smaller(own, rank_of(y, id)); });
  own = lowest_rank(row.team, own);
  const int listed = smaller(args.listed_ids, 1);
  // Only this thread reads it.
  if (row.team.rank() < listed) *listed_ranks(args, row) = own;
  publish_ids(args, row, id_of(own),
              {finish_statistics({}, best, row.transform), Scoring::kKnown, listed, 0}, 1, 0);
}

// Takes the target's terms out of sums that are measured from the best id.
GRPOJIT_INLINE PartialSums without_target(PartialSums all, float logit, float exponent) {
  const float v = at_least((logit - all.maximum) * exponent, kExponentFloor);
  const float power = fast_exp2(v);
  return {all.maximum, larger(all.sum - power, 0.0F), smaller(all.weighted - v * power, 0.0F)};
}

// One block takes one row.
GRPOJIT_KERNEL(draw_tokens, DrawArgs) {
  GRPOJIT_TEAM_SHARED SelectRoom room;
  const SampledRow row(args, team, team.block());
  const RowFilters filters(args.filters, row.token);
  const Noise noise = noise_of(args, row.token);
  const SweptRow* swept = args.swept ? args.room.swept + row.index : nullptr;
  const Survey survey = args.swept ? swept->survey : survey_row(row, filters);
  if (const Fault fault = fault_of(survey, filters); fault != Fault::kNone)
    return refuse_row(args, row, fault);
  if (keeps_only_best(survey, filters)) return take_best(args, row, survey.top);

  Kept kept{logit_of(survey.top)};
  KeptSums sums{{}, spec::kVocab};
  int leaders = 0;
  const bool settled = args.swept && is_settled(*swept);
  if (settled) {
    sums = finish_sweeps(args, row, *swept, room, kept);
    leaders = load_leaders(args, row, *swept, room.list, kept);
  } else {
    apply_filters(row, room, filters, kept, survey.mass);
  }
  const int target = draw_id(row, noise, kept, filters.any());
  const float logit = row.at(target);

  // The sweeps' sums serve for a long support that is not returned, and so cannot be replayed.
  const int width = args.samples.support_ids.width;
  if (settled && !kept.is_short && sums.size > width) {
    sums.others = without_target(sums.others, logit, row.transform.exponent);
  } else if (needs_sums(args, survey)) {
    sums = sum_kept(row, room.list, kept, target, highest_other(row, kept, target));
  }
  DrawnRow drawn{finish_statistics(sums.others, logit, row.transform), Scoring::kKnown,
                 smaller(sums.size, args.listed_ids), -1};
  const float log2_mass = drawn.statistics.log2_sum;
  if (const int listed = drawn.listed; listed > 0) {
    Rank* ranks = listed_ranks(args, row);
    list_best(row, room, kept, sums.size, listed, kept.is_short || leaders >= listed, ranks);
    if (const Rank own = rank_of(logit, target); own <= ranks[listed - 1])
      drawn.place = partition_point(listed, [&](int i) { return ranks[i] >= own; });
  }

  if (sums.size <= width) {
    if (args.has_head()) drawn.scoring = Scoring::kByDots;
  } else if (!survey.is_cut && args.fused) {
    drawn.scoring = Scoring::kByScores;
  } else if (!survey.is_cut) {
    drawn.statistics = whole_row_statistics(args, row, target);
  }
  publish_ids(args, row, target, drawn, sums.size, log2_mass);
}

}  // namespace grpojit::kernel
