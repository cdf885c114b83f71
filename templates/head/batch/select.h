// Picks the rows of a chunk that have a gradient. Rows past the new end fill the holes before it,
// which moves the fewest.
#pragma once

#include "templates/device/team_algorithms.h"
#include "templates/head/softmax.h"

namespace grpojit::kernel {

GRPOJIT_INLINE void select_active_rows(const SelectArgs& args, Team team) {
  const Selection& selection = args.selection;
  const int count = args.rows.count();
  const int* tokens = args.rows.tokens + args.rows.begin();
  const auto is_active = [&](int row) { return !args.batch.coefficients[tokens[row]].zero(); };

  int active = 0;
  for (int row = team.rank(); row < count; row += Team::kSize) active += is_active(row) ? 1 : 0;
  active = team.sum(active);

  enumerate(team, active, count, is_active, [&](int row, bool moves, int order) {
    if (moves) selection.movers[order] = row;
  });
  team.sync();

  float largest_scale = 0;
  const auto is_hole = [&](int row) { return !is_active(row); };
  enumerate(team, 0, active, is_hole, [&](int row, bool hole, int order) {
    const int source = hole ? selection.movers[order] : row;
    const int token = tokens[source];
    const float slope = args.slope * args.batch.tokens[token].inverse_temperature;
    const float scale = args.normalised ? gradient_scale(args.batch.statistics[token],
                                                         args.batch.coefficients[token], slope)
                                        : 1.0F;
    selection.source_rows[row] = source;
    selection.tokens[row] = token;
    selection.scales[row] = scale;
    largest_scale = larger(largest_scale, scale);
  });
  largest_scale = team.reduce(largest_scale, [](float a, float b) { return larger(a, b); });

  if (team.rank() != 0) return;
  args.batch.summary->active_bounds[1] = active;
  args.batch.summary->product_scalars[0] = active > 0 ? largest_scale : 1.0F;
}

#ifndef GRPOJIT_MERGED_KERNELS
GRPOJIT_KERNEL(select_rows, SelectArgs) { select_active_rows(args, team); }
#endif

}  // namespace grpojit::kernel
