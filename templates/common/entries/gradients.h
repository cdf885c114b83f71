// A row's logit gradient is a dense part, which the usual kernels write, and its entries, which
// replace their columns of that. Under a support the dense part is 0, unless the whole vocabulary's
// entropy has a gradient.
#pragma once

#include "templates/common/entries/row.h"
#include "templates/common/runs.h"

namespace grpojit::kernel {

// The upstream gradients of one token's score ids.
class ScoreUpstream {
 public:
  ScoreUpstream(const EntryArgs& args, const EntryRow& row)
      : args_(args), list_(args.scored, row.index, row.token) {
    if (args.grad_score_logprobs.rows.data == nullptr || args.entries.ranges[row.index].bad_support)
      list_.length = 0;
  }

  // Over every `step`-th id from `first` that `counts`, less the padding.
  template <typename Counts>
  float sum(int first, int step, Counts counts) const {
    float total = 0;
#pragma unroll 1
    for (int k = first; k < list_.length; k += step) {
      const i64 id = list_.id(args_.scored, k);
      if (id < 0 || id >= args_.vocab || !counts(id - args_.first_id)) continue;
      total += read_float(list_.at(args_.grad_score_logprobs, k),
                          args_.grad_score_logprobs.rows.element);
    }
    return total;
  }

 private:
  const EntryArgs& args_;
  TokenList list_;
};

GRPOJIT_INLINE float entropy_slope(const EntryArgs& args, const EntryRow& row, int entry) {
  const bool over_support = args.has_support && !args.vocabulary_entropy;
  if (over_support && !row.in_support(entry)) return 0;
  const float logprob = over_support ? row.logprob(args, entry) : row.dense_logprob(args, entry);
  return -exp(logprob) *
         (at_least(logprob, kExponentFloor) + args.batch.statistics[row.index].entropy);
}

// Finds each entry's whole gradient, and leaves the row with the coefficients of its dense part.
// One block takes one row.
GRPOJIT_KERNEL(differentiate_entries, EntryArgs) {
  const int index = token_of_row(args, team.block());
  if (index < 0) return;
  const EntryRow row(args, index);
  const Coefficients given = args.batch.coefficients[index];
  const ScoreUpstream upstream(args, row);
  const auto team_sum = [&](auto counts) {
    return team.sum(upstream.sum(team.rank(), Team::kSize, counts));
  };
  const int target = row.token.target;
  const float on_others = team_sum([&](i64 column) { return column != target; });
  const float on_target = team_sum([&](i64 column) { return column == target; });
  // Every log-prob of the row pushes against the same normaliser.
  const float total = given.logprob + on_target + on_others;

  float magnitude = 0;
#pragma unroll 1
  for (int entry = team.rank(); entry < row.count; entry += Team::kSize) {
    const int column = row.column(entry);
    const float logprob = row.logprob(args, entry);
    float gradient = 0;
    if (column == target) {
      gradient = -on_others - total * expm1(logprob);
    } else {
      gradient = upstream.sum(0, 1, [&](i64 other) { return other == column; });
      if (!args.has_support || row.in_support(entry)) gradient -= total * exp(logprob);
    }
    if (given.entropy != 0) gradient += given.entropy * entropy_slope(args, row, entry);
    if (args.softcap) gradient = through_cap<true>(gradient, row.capped_logit(args, entry));
    magnitude += abs(gradient);
    row.gradients[entry] = gradient * row.transform.slope;
    if (args.by_column.counts != nullptr && row.gradients[entry] != 0)
      atomic_add(args.by_column.counts + column, 1);
  }
  magnitude = team.sum(magnitude);
  if (team.rank() != 0) return;
  args.batch.coefficients[index] = {
      .logprob = args.has_support ? 0.0F : total,
      .entropy = args.has_support && !args.vocabulary_entropy ? 0.0F : given.entropy,
      .entries = magnitude};
}

// Writes the entries over their columns of a dense logit gradient. One block takes one row.
GRPOJIT_KERNEL(patch_entries, EntryArgs) {
  const int index = token_of_row(args, team.block());
  if (index < 0 || args.batch.coefficients[index].zero()) return;
  const EntryRow row(args, index);
  char* gradient = input_row(args, team.block(), row.token);
  const float scale = args.row_scales == nullptr ? 1.0F : args.row_scales[team.block()];
#pragma unroll 1
  for (int entry = team.rank(); entry < row.count; entry += Team::kSize) {
    const int column = row.column(entry) - args.first_column;
    if (column < 0 || column >= args.columns) continue;
    const float value[kRun] = {row.gradients[entry] / scale};
    store_run(gradient, args.input.element, column, 1, value);
  }
}

}  // namespace grpojit::kernel
