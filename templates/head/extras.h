// The extra statistics: their sums over rows of logits, and their way to the outputs. The fused
// routes take the same sums in their first GEMM's epilogue.
#pragma once

#include "templates/device/runs.h"
#include "templates/device/team.h"
#include "templates/head/abi/extras.h"
#include "templates/head/softmax.h"
#include "templates/head/tokens.h"
#include "templates/head/top_contest.h"

namespace grpojit::kernel {

// After the row's statistics, whose anchor it uses. One block takes one row.
GRPOJIT_KERNEL(sum_row_extras, ExtraArgs) {
  const bool listed = args.rows.tokens != nullptr;
  if (listed && team.block() >= args.rows.count()) return;
  const int index = listed ? args.rows.token(team.block()) : team.block();
  const Token token = args.batch.tokens[index];
  if (token.target == kMasked) return;
  const char* logits =
      listed ? args.logits.row(team.block()) : args.logits.at(token.sequence, token.position);
  const Transform transform = row_transform(args.transform, token);
  const float anchor = args.batch.statistics[index].anchor;
  const float per_column = 1 / static_cast<float>(args.vocab);

  double squares = 0;
  double mean = 0;
  TopContest contest;
#pragma unroll 1
  for (int first = team.rank() * kRun; first < args.columns; first += Team::kSize * kRun) {
    float values[kRun];
    load_run(logits, args.logits.element, first, args.columns - first, values);
    float run_squares = 0;
    float run_mean = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (first + i >= args.columns) continue;
      const float y = args.softcap ? capped<true>(values[i], transform) : values[i];
      run_squares += fast_exp2(2 * (y - anchor) * transform.exponent);
      run_mean = fma(y, per_column, run_mean);
      contest.add(y, first + i, token.target);
    }
    squares += run_squares;
    mean += run_mean;
  }
  contest.reduce(
      [&](float y) { return team.reduce(y, [](float a, float b) { return at_least(a, b); }); });
  squares = team.sum(squares);
  mean = team.sum(mean);
  if (team.rank() != 0) return;
  args.extras[index] = {.squares = static_cast<float>(squares),
                        .mean = static_cast<float>(mean),
                        .to_beat = contest.to_beat(token.target),
                        .target = contest.target};
}

// A rank's sums, with `squares` as probabilities of the whole vocabulary.
GRPOJIT_INLINE RowExtras own_extras(const ExtraArgs& args, int index, const Token& token) {
  if (args.columns == 0) return {.to_beat = -infinity(), .target = -infinity()};
  RowExtras extras = args.extras[index];
  const float per_sum = exp2(-args.batch.statistics[index].log2_sum);
  extras.squares = extras.squares * per_sum * per_sum;
  const i64 id =
      read_index(args.token_ids.at(token.sequence, token.position), args.token_ids.element);
  if (token.target == kForeign && id > args.first_id) extras.to_beat = next_above(extras.to_beat);
  return extras;
}

// Every other rank's place gets zeros, so that the sum is an exact gather. One thread takes one
// token.
GRPOJIT_KERNEL(share_extras, ExtraArgs) {
  const int index = team.block() * Team::kSize + team.rank();
  if (index >= args.batch.token_count) return;
  const Token token = args.batch.tokens[index];
#pragma unroll 1
  for (int rank = 0; rank < args.ranks; ++rank) {
    const bool own = rank == args.rank && token.target != kMasked;
    args.shares[i64{rank} * args.batch.token_count + index] =
        own ? own_extras(args, index, token) : RowExtras{};
  }
}

GRPOJIT_KERNEL(publish_extras, ExtraArgs) {
  const int index = team.block() * Team::kSize + team.rank();
  if (index >= args.batch.token_count) return;
  const Token token = args.batch.tokens[index];
  float log_squares = token.is_faulty() ? not_a_number() : 0.0F;
  float mean = log_squares;
  bool is_top = false;
  if (token.target != kMasked) {
    RowExtras whole = args.ranks == 0 ? own_extras(args, index, token) : args.shares[index];
#pragma unroll 1
    for (int rank = 1; rank < args.ranks; ++rank) {
      const RowExtras share = args.shares[i64{rank} * args.batch.token_count + index];
      whole = {.squares = whole.squares + share.squares,
               .mean = whole.mean + share.mean,
               .to_beat = at_least(whole.to_beat, share.to_beat),
               .target = at_least(whole.target, share.target)};
    }
    log_squares = smaller(log(whole.squares), 0.0F);
    mean = whole.mean * (row_transform(args.transform, token).exponent * kLn2);
    // A NaN among the logits shows in the normaliser, and leaves no column on top.
    const float logprob = args.batch.statistics[index].logprob;
    is_top = whole.target >= whole.to_beat && logprob == logprob;
  }
  write(args.log_sum_sq_probs, token, log_squares);
  write(args.mean_logits, token, mean);
  if (args.is_top1.data != nullptr)
    *reinterpret_cast<bool*>(args.is_top1.at(token.sequence, token.position)) = is_top;
}

}  // namespace grpojit::kernel
