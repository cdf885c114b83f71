// Orders the rows by the weight of their tails, and decides whether sorting will repay its cost.
#pragma once

#include "templates/head/tolerance/basics.h"

namespace grpojit::kernel {

// What `factor` times a row would add up to, in absolute value, if each group of columns were like
// the geometric mean of a sample of them. The few likely ids hardly move that mean.
GRPOJIT_INLINE float tail_weight(const StairArgs& args, Warp warp, int row, float factor) {
  constexpr int kAtOnce = Warp::kSize / GroupTeam::kSize;
  constexpr int kBatch = 4;
  const int whole_groups = args.vocab / kGroupColumns;
  if (whole_groups == 0) return infinity();
  const int samples = smaller(round_up(whole_groups, kAtOnce * kBatch), 128);
  float logs = 0;
#pragma unroll 2
  for (int first = warp.rank / GroupTeam::kSize; first < samples; first += kAtOnce * kBatch) {
    float sums[kBatch] = {};
    for (int run = warp.rank % GroupTeam::kSize, i = 0; i < kGroupRuns; i += GroupTeam::kSize) {
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const auto group = static_cast<int>(i64{first + j * kAtOnce} * whole_groups / samples);
        const GradientRun loaded = runs_of(args.gradient, row)[group * kGroupRuns + run + i];
#pragma unroll
        for (const spec::Gradient value : loaded.values) sums[j] += abs(to_float(value));
      }
    }
#pragma unroll
    for (const float sum : sums) logs += log2(larger(GroupTeam::sum(sum) * factor, 1e-20F));
  }
  return exp2(Warp::sum(logs) / static_cast<float>(samples * GroupTeam::kSize)) *
         static_cast<float>(whole_groups);
}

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
    const int index = args.rows.token(row);
    const Coefficients upstream = args.batch.coefficients[index];
    const RowStatistics statistics = args.batch.statistics[index];
    const float size = (abs(upstream.logprob * expm1(statistics.logprob)) +
                        abs(upstream.entropy * statistics.entropy) + upstream.entries) *
                       abs(args.slope * args.batch.tokens[index].inverse_temperature);
    const float importance = args.bounds_each_row ? 1 / larger(size, 1e-30F) : 1.0F;
    const float tail =
        tail_weight(args, warp, row, abs(args.row_scales[row]) / larger(size, 1e-37F));
    if (warp.rank != 0) return;
    args.room.row_keys[row] = key_of(tail * size * importance);
    args.room.rows[row] = {.size = size * importance,
                           .importance = importance,
                           .input_norm = input_norm,
                           .target = args.batch.tokens[index].target};
  });
}

// Sorting costs about a quarter of a GEMM, which only rows with a light tail can repay.
GRPOJIT_INLINE void decide_to_sort(const StairArgs& args, Team team) {
  // A tail is light if it is below this many tolerances of the typical row.
  constexpr float kLightTolerances = 4;
  // About this much of the weight gradient's squared norm is what the probe finds on real rollouts.
  constexpr float kProbedShare = 0.7F;
  const StairRoom& room = args.room;
  const int count = args.rows.count();
  u32 largest = 0;
#pragma unroll 8
  for (int row = team.rank(); row < count; row += Team::kSize)
    largest = larger(largest, key_of(room.rows[row].size));
  const auto unit =
      bit_cast<float>(team.reduce(largest, [](u32 a, u32 b) { return larger(a, b); }));
  float squares = 0;
  float energy = 0;
#pragma unroll 8
  for (int row = team.rank(); row < count; row += Team::kSize) {
    const StairRow own = room.rows[row];
    squares += squared(own.size / unit);
    energy += squared(own.size / unit * own.input_norm);
  }
  energy = team.sum(energy);
  const float typical_size = unit * sqrt(team.sum(squares) / static_cast<float>(count));
  int light = 0;
#pragma unroll 8
  for (int row = team.rank(); row < count; row += Team::kSize) {
    const auto tail = bit_cast<float>(room.row_keys[row]);
    light += tail < kLightTolerances * args.tolerance * typical_size ? 1 : 0;
  }
  const bool repays = team.sum(light) * 3 > count;
  if (team.rank() != 0) return;
  *room.state = {.bounds = {0, repays ? count : 0},
                 .is_exact = repays ? 0 : 1,
                 .unit = unit,
                 .typical_energy = kProbedShare * energy / static_cast<float>(args.whole_vocab)};
}

// It has one more block than its rows need, which decides.
GRPOJIT_KERNEL(order_rows, StairArgs) {
  const StairRoom& room = args.room;
  if (team.block() == ceil_div(args.rows.limit, kRankedPerBlock)) return decide_to_sort(args, team);
  rank_keys(team, room.row_keys, args.rows.count(), [&](GroupTeam subteam, int row, int position) {
    if (subteam.rank != 0) return;
    room.source_rows[position] = row;
    room.tokens[position] = args.rows.token(row);
    room.scales[position] = args.row_scales[row];
  });
}

}  // namespace grpojit::kernel
