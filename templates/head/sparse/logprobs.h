// The softmax over each row's support, and the log-probs of its score ids.
#pragma once

#include "templates/head/sparse/exact_sums.h"
#include "templates/head/sparse/list.h"

namespace grpojit::kernel {

// One block takes one row.
GRPOJIT_KERNEL(sum_supports, EntryArgs) {
  const int index = token_of_row(args, team.block());
  if (index < 0) return;
  const EntryRow row(args, index);
  const auto for_each_other = [&](auto visit) {
#pragma unroll 1
    for (int entry = team.rank(); entry < row.count; entry += Team::kSize) {
      if (row.in_support(entry) && row.column(entry) != row.token.target)
        visit(row.capped_logit(args, entry));
    }
  };
  const PartialSums others =
      sum_exactly(team, highest_of(team, for_each_other), row.transform, for_each_other);
  if (team.rank() != 0) return;

  const bool has_target = row.token.target != kForeign && row.count > 0;
  RowStatistics statistics = finish_statistics(
      others, has_target ? row.capped_logit(args, row.find(row.token.target)) : -infinity(),
      row.transform);
  // A shard may hold none of the support, and still has to measure its score ids from something.
  if (!has_target && others.sum == 0) statistics.anchor = 0;
  args.batch.statistics[index] = statistics;
}

// Once the shards are merged. One thread takes one row.
GRPOJIT_KERNEL(publish_supports, EntryArgs) {
  const int index = token_of_row(args, team.block() * Team::kSize + team.rank());
  if (index < 0) return;
  RowStatistics statistics =
      args.entries.is_whole[index] ? args.dense_statistics[index] : args.batch.statistics[index];
  if (args.vocabulary_entropy) statistics.entropy = args.dense_statistics[index].entropy;
  if (args.entries.ranges[index].bad_support)
    statistics.logprob = statistics.entropy = not_a_number();
  publish_statistics(args.batch, args.outputs, index, args.batch.tokens[index], statistics);
}

// Calls `visit(list, k)` for each score id of this block's token. The ids of a flat tensor that
// belong to no token get `unowned`, in `field`.
template <typename Visit>
GRPOJIT_INLINE void for_each_score_id(const EntryArgs& args, Team team, const ListField& field,
                                      Visit visit) {
  const int tokens = args.batch.token_count;
  const bool ok = offsets_are_ok(args);
  const Field& offsets = args.scored.offsets;
  if (offsets.data != nullptr) {
    const i64 owned = ok ? read_index(offsets.row(tokens), offsets.element) : 0;
#pragma unroll 1
    for (i64 k = owned + i64{team.block()} * Team::kSize + team.rank(); k < args.scored.width;
         k += i64{larger(tokens, 1)} * Team::kSize)
      *reinterpret_cast<float*>(field.rows.data + k * field.stride) = ok ? 0 : not_a_number();
    if (!ok) return;
  }
  if (team.block() >= tokens) return;
  const TokenList list(args.scored, team.block(), args.batch.tokens[team.block()]);
#pragma unroll 1
  for (int k = team.rank(); k < list.length; k += Team::kSize)
    *reinterpret_cast<float*>(list.at(field, k)) = visit(list, k);
}

// One block takes one token. A shard gives 0 for the ids of other shards.
GRPOJIT_KERNEL(score_entries, EntryArgs) {
  for_each_score_id(args, team, args.score_sums, [&](const TokenList& list, int k) {
    if (list.token.target == kMasked) return list.token.is_faulty() ? not_a_number() : 0.0F;
    const i64 id = list.id(args.scored, k);
    if (id < 0) return 0.0F;
    if (id >= args.vocab || args.entries.ranges[team.block()].bad_support) return not_a_number();
    if (id < args.first_id || id >= args.first_id + args.columns) return 0.0F;
    const EntryRow row(args, team.block());
    const int entry = row.find(static_cast<int>(id) - args.first_id);
    const float logprob = row.logprob(args, entry);
    // Outside the support the value is no log-prob, and may well be above 0.
    return !row.over_support || row.in_support(entry) ? smaller(logprob, 0.0F) : logprob;
  });
}

// From the ranks' sums to the caller's tensor.
GRPOJIT_KERNEL(spread_scores, EntryArgs) {
  for_each_score_id(args, team, args.score_logprobs, [&](const TokenList& list, int k) {
    return read<float>(list.at(args.score_sums, k));
  });
}

}  // namespace grpojit::kernel
