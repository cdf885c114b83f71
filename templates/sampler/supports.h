// Finishes a draw from the head. `linear_logprobs` takes a support's logits from dot products, and
// not from a GEMM, so the sampler does too for a support that it returns.
#pragma once

#include "templates/head/sparse/dot.h"
#include "templates/head/sparse/exact_sums.h"
#include "templates/sampler/ranks.h"

namespace grpojit::kernel {

GRPOJIT_KERNEL(dot_supports, DrawArgs) {
  const int row = team.block() / args.teams_per_support;
  const DrawnRow drawn = args.room.draws[row];
  if (drawn.scoring != Scoring::kByDots) return;
  const Token token = args.batch.tokens[args.first_row + row];
  const i64 first = i64{row} * args.listed_ids;
#pragma unroll 1
  for (int i = team.block() % args.teams_per_support; i < drawn.listed;
       i += args.teams_per_support) {
    const float logit =
        dot_logit(team, args.hidden.at(token.sequence, token.position), args.hidden.element,
                  args.weight, args.bias, id_of(args.room.ranks[first + i]), args.hidden_size);
    if (team.rank() == 0)
      args.room.dots[first + i] = args.softcap ? capped<true>(logit, args.transform) : logit;
  }
}

// One block takes one row.
GRPOJIT_KERNEL(score_by_dots, DrawArgs) {
  const DrawnRow drawn = args.room.draws[team.block()];
  if (drawn.scoring != Scoring::kByDots) return;
  const Token token = args.batch.tokens[args.first_row + team.block()];
  const float* logits = args.room.dots + i64{team.block()} * args.listed_ids;
  const auto for_each_other = [&](auto visit) {
#pragma unroll 1
    for (int i = team.rank(); i < drawn.listed; i += Team::kSize) {
      if (i != drawn.place) visit(logits[i]);
    }
  };
  const Transform transform = row_transform(args.transform, token);
  const RowStatistics statistics = finish_statistics(
      sum_exactly(team, highest_of(team, for_each_other), transform, for_each_other),
      logits[drawn.place], transform);
  if (team.rank() == 0) publish_draw(args, token, drawn.place, statistics);
}

}  // namespace grpojit::kernel
