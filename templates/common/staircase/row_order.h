// Orders the rows by the weight of their tails, and decides whether sorting will repay its cost.
#pragma once

#include "templates/common/staircase/basics.h"

namespace grpojit::kernel {

// Also zeroes each row's padding, so that the later kernels read whole groups.
GRPOJIT_KERNEL(measure_rows, StairArgs) {
  for_each_measured_row(team, args.rows.count(), [&](Warp warp, int row) {
    auto* gradient = reinterpret_cast<spec::Gradient*>(args.gradient.row(row));
    for (int column = args.vocab + warp.rank; column < args.columns(); column += Warp::kSize)
      gradient[column] = {};
    float input_norm = 1;
    if (const Field& inputs = args.scaled_inputs; inputs.data != nullptr) {
      const float scale = args.row_scales[row];
      input_norm = sqrt(squared_norm(warp, inputs.row(row), inputs.element, args.hidden,
                                     scale == 0 ? 0.0F : 1 / scale));
    }
    if (warp.rank != 0) return;
    const int index = args.rows.token(row);
    const Coefficients upstream = args.batch.coefficients[index];
    const RowStatistics statistics = args.batch.statistics[index];
    const float size = (abs(upstream.logprob * expm1(statistics.logprob)) +
                        abs(upstream.entropy * statistics.entropy) + upstream.entries) *
                       abs(args.slope * args.batch.tokens[index].inverse_temperature);
    const float importance = args.bounds_each_row ? 1 / larger(size, 1e-30F) : 1.0F;
    args.room.rows[row] = {.size = size * importance,
                           .importance = importance,
                           .input_norm = input_norm,
                           .target = args.batch.tokens[index].target};
  });
}

GRPOJIT_KERNEL(weigh_rows, StairArgs) {
  const int first = team.block() * kWeighedRowsPerBlock;
  const int count = args.rows.count();
  if (first >= count) return;
  float sums[kWeighedRowsPerBlock] = {};
#pragma unroll 2
  for (int run = team.rank(); run < args.columns() / kRun; run += Team::kSize) {
    GradientRun loaded[kWeighedRowsPerBlock];
#pragma unroll
    for (int r = 0; r < kWeighedRowsPerBlock; ++r)
      loaded[r] = runs_of(args.gradient, smaller(first + r, count - 1))[run];
    float lightness[kRun];
    load_whole_run(reinterpret_cast<const BFloat16*>(args.room.lightness) + run * kRun, lightness);
#pragma unroll
    for (int r = 0; r < kWeighedRowsPerBlock; ++r) {
#pragma unroll
      for (int j = 0; j < kRun; ++j)
        sums[r] = fma(abs(to_float(loaded[r].values[j])), lightness[j], sums[r]);
    }
  }
#pragma unroll
  for (int r = 0; r < kWeighedRowsPerBlock; ++r) {
    const float sum = team.sum(sums[r]);
    if (team.rank() != r % Team::kSize || first + r >= count) continue;
    args.room.row_keys[first + r] =
        key_of(sum * row_factor(args, first + r, args.room.state->unit));
  }
}

// Sorting costs about a tenth of a GEMM, which only rows with a light tail can repay.
GRPOJIT_INLINE void decide_to_sort(const StairArgs& args, Team team) {
  StairState& state = *args.room.state;
  const int count = args.rows.count();
  int light = 0;
  for (int row = team.rank(); row < count; row += Team::kSize)
    light += bit_cast<float>(args.room.row_keys[row]) < args.tolerance * state.typical_size ? 1 : 0;
  const bool repays = team.sum(light) * 3 > count;
  if (team.rank() != 0) return;
  state.bounds[1] = repays ? count : 0;
  state.is_exact = repays ? 0 : 1;
}

GRPOJIT_KERNEL(order_rows, StairArgs) {
  const StairRoom& room = args.room;
  if (team.block() == 0) decide_to_sort(args, team);
  rank_keys(team, room.row_keys, args.rows.count(), [&](GroupTeam subteam, int row, int position) {
    if (subteam.rank != 0) return;
    room.source_rows[position] = row;
    room.tokens[position] = args.rows.token(row);
    room.scales[position] = args.row_scales[row];
  });
}

}  // namespace grpojit::kernel
