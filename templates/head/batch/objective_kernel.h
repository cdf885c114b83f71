// Turns the statistics of a chunk's tokens into loss terms and coefficients. One block takes one
// sequence, which the chunk holds whole if the objective needs that.
#pragma once

#include "templates/device/team.h"
#include "templates/objective/objective.h"

namespace grpojit::kernel {

GRPOJIT_INLINE void evaluate_sequence(const ObjectiveArgs& args, Team team) {
  using Formula = spec::Objective;
  const Batch& batch = args.batch;
  const int chunk_begin = args.rows.begin();
  const int begin = larger(batch.sequence_starts[team.block()], chunk_begin);
  const int end = smaller(batch.sequence_starts[team.block() + 1], chunk_begin + args.rows.count());
  if (begin >= end) return;

  const auto for_each_token = [&](auto visit) {
#pragma unroll 1
    for (int slot = begin + team.rank(); slot < end; slot += Team::kSize) {
      const int index = batch.live[slot];
      visit(index, Formula::load(batch, args.loss, index, batch.tokens[index]),
            batch.statistics[index]);
    }
  };

  if constexpr (!Formula::kNeedsSequence) {
    for_each_token([&](int index, const TokenInputs& inputs, const RowStatistics& row) {
      Formula::apply(batch, args.loss, index, inputs, row, true);
    });
  } else {
    const Settings& settings = args.loss.settings;
    SequenceSums sums{};
    for_each_token([&](int /*index*/, const TokenInputs& inputs, const RowStatistics& row) {
      Formula::add_to_sequence(sums, settings, inputs, row);
    });
    for (double& sum : sums.values) sum = team.sum(sum);
    const Sequence sequence = sums.finish(end - begin);

    // A token moves the loss through itself, and through the sequence's means.
    double by_mean = 0;
    double by_own_mean = 0;
    for_each_token([&](int index, const TokenInputs& inputs, const RowStatistics& row) {
      const Share share = Formula::share(settings, inputs, row, sequence);
      store_share(batch, index, inputs, share);
      by_mean += share.by_mean;
      by_own_mean += share.by_own_mean;
    });
    const auto through_mean = static_cast<float>(team.sum(by_mean) / (end - begin));
    const auto through_own_mean = static_cast<float>(team.sum(by_own_mean) / (end - begin));
    for_each_token([&](int index, const TokenInputs& inputs, const RowStatistics& row) {
      batch.coefficients[index].logprob +=
          through_mean + through_own_mean * Formula::own_summand_slope(settings, inputs, row);
      batch.terms[index].loss = loss_or_nan(batch.terms[index].loss, batch.coefficients[index]);
    });
  }
}

#ifndef GRPOJIT_MERGED_KERNELS
GRPOJIT_KERNEL(apply_objective, ObjectiveArgs) { evaluate_sequence(args, team); }
#endif

}  // namespace grpojit::kernel
