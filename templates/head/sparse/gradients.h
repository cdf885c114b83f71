// A row's logit gradient is a dense part, which the usual kernels write, and its entries, which
// replace their columns of that. Under a support the dense part is 0, unless the whole vocabulary's
// entropy has a gradient.
#pragma once

#include "templates/device/runs.h"
#include "templates/device/team_algorithms.h"
#include "templates/head/sparse/row.h"

namespace grpojit::kernel {

// The upstream gradients of one token's score ids. The whole team makes it.
class ScoreUpstream {
 public:
  ScoreUpstream(const EntryArgs& args, Team team, const EntryRow& row)
      : args_(args), list_(args.scored, row.index, row.token) {
    if (args.grad_score_logprobs.rows.data == nullptr || args.entries.ranges[row.index].bad_support)
      list_.length = 0;
    if (list_.length == 0) return;
    order_ = args.entries.score_order + list_.before;
#pragma unroll 1
    for (int k = team.rank(); k < list_.length; k += Team::kSize) {
      const i64 column = list_.id(args.scored, k) - args.first_id;
      const bool is_own = column >= 0 && column < args.columns;
      order_[k] = static_cast<u64>(is_own ? column : kNoPosition) << 32 | static_cast<u32>(k);
    }
    team.sync();
    sort(team, order_, list_.length);
  }

  // Over the ids of every shard that `counts`, less the padding.
  template <typename Counts>
  float sum(Team team, Counts counts) const {
    float total = 0;
#pragma unroll 1
    for (int k = team.rank(); k < list_.length; k += Team::kSize) {
      const i64 id = list_.id(args_.scored, k);
      if (id >= 0 && id < args_.vocab && counts(id - args_.first_id)) total += at(k);
    }
    return team.sum(total);
  }

  // Over the places that name this column, in their order.
  float of_column(int column) const {
    const auto column_at = [&](int i) { return static_cast<int>(order_[i] >> 32); };
    float total = 0;
#pragma unroll 1
    for (int i = partition_point(list_.length, [&](int j) { return column_at(j) >= column; });
         i < list_.length && column_at(i) == column; ++i)
      total += at(static_cast<int>(static_cast<u32>(order_[i])));
    return total;
  }

 private:
  float at(int k) const {
    return read_float(list_.at(args_.grad_score_logprobs, k),
                      args_.grad_score_logprobs.rows.element);
  }

  const EntryArgs& args_;
  TokenList list_;
  u64* order_ = nullptr;
};

GRPOJIT_INLINE float entropy_slope(const EntryArgs& args, const EntryRow& row, int entry) {
  const bool over_support = row.over_support && !args.vocabulary_entropy;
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
  const ScoreUpstream upstream(args, team, row);
  const int target = row.token.target;
  const float on_others = upstream.sum(team, [&](i64 column) { return column != target; });
  const float on_target = upstream.sum(team, [&](i64 column) { return column == target; });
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
      gradient = upstream.of_column(column);
      if (!row.over_support || row.in_support(entry)) gradient -= total * exp(logprob);
    }
    if (given.entropy != 0) gradient += given.entropy * entropy_slope(args, row, entry);
    if (args.softcap) gradient = through_cap<true>(gradient, row.capped_logit(args, entry));
    magnitude += abs(gradient);
    row.gradients[entry] = gradient * row.transform.slope;
    if (row.is_sparse && args.by_column.counts != nullptr && row.gradients[entry] != 0)
      atomic_add(args.by_column.counts + column, 1);
  }
  magnitude = team.sum(magnitude);
  if (team.rank() != 0) return;
  // The GEMMs take a sparse row for one with no gradient.
  args.entries.ranges[index].has_sparse_gradient = row.is_sparse && magnitude != 0;
  args.batch.coefficients[index] = {
      .logprob = row.over_support ? 0.0F : total,
      .entropy = row.over_support && !args.vocabulary_entropy ? 0.0F : given.entropy,
      .entries = row.is_sparse ? 0.0F : magnitude};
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
