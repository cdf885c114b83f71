// Chooses the order of the columns and of the rows. The order decides only how much work is saved:
// the cuts keep the tolerance under any.
#pragma once

#include "templates/common/staircase/basics.h"

namespace grpojit::kernel {

// A column's key holds whether it is a target, the leading bits of its energy, and its place.
inline constexpr u32 kTargetBit = 1U << 30;
inline constexpr u32 kPlaceMask = kSegmentColumns - 1;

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
    args.room.rows[row] = {
        .size = size * importance, .importance = importance, .input_norm = input_norm};
  });
}

// Every block finds the unit for itself, and the first keeps it.
GRPOJIT_INLINE float find_unit(const StairArgs& args, Team team) {
  const int count = args.rows.count();
  u32 largest = 0;
  for (int row = team.rank(); row < count; row += Team::kSize)
    largest = larger(largest, key_of(args.room.rows[row].size));
  const auto unit =
      bit_cast<float>(team.reduce(largest, [](u32 a, u32 b) { return larger(a, b); }));
  if (team.block() != 0) return unit;
  float squares = 0;
  for (int row = team.rank(); row < count; row += Team::kSize) {
    const float size = args.room.rows[row].size / unit;
    squares = fma(size, size, squares);
  }
  squares = team.sum(squares);
  if (team.rank() == 0)
    *args.room.state = {.unit = unit, .typical_size = sqrt(squares / static_cast<float>(count))};
  return unit;
}

// A column's energy is the sum of its squared terms in the weight gradient. One block takes one
// segment of one slice of the rows.
GRPOJIT_KERNEL(weigh_columns, StairArgs) {
  constexpr int kBatch = 8;
  GRPOJIT_TEAM_SHARED float factors[kStairThreads];
  const float unit = find_unit(args, team);
  const int slice = team.block() / args.segments();
  const int slice_rows = ceil_div(args.rows.count(), args.energy_slices());
  const int end = smaller((slice + 1) * slice_rows, args.rows.count());
  const int first_run = team.block() % args.segments() * kSegmentRuns;
  const int end_run = smaller(first_run + kSegmentRuns, args.columns() / kRun);
  auto* energies = reinterpret_cast<Run<float>*>(args.room.energies + i64{slice} * args.columns());
  for (int run = first_run + team.rank(); run < end_run; run += Team::kSize) energies[run] = {};

#pragma unroll 1
  for (int first = slice * slice_rows; first < end; first += kStairThreads) {
    team.sync();
    for (int i = team.rank(); i < kStairThreads; i += Team::kSize) {
      const int row = first + i;
      factors[i] = row < end ? row_factor(args, row, unit) * args.room.rows[row].input_norm : 0.0F;
    }
    team.sync();
    for (int run = first_run + team.rank(); run < end_run; run += Team::kSize) {
      Run<float> sums = energies[run];
#pragma unroll 1
      for (int i = 0; i < smaller(end - first, kStairThreads); i += kBatch) {
        GradientRun loaded[kBatch];
#pragma unroll
        for (int r = 0; r < kBatch; ++r)
          loaded[r] = runs_of(args.gradient, smaller(first + i + r, end - 1))[run];
#pragma unroll
        for (int r = 0; r < kBatch; ++r) {
#pragma unroll
          for (int j = 0; j < kRun; ++j) {
            const float term = to_float(loaded[r].values[j]) * factors[i + r];
            sums.values[j] = fma(term, term, sums.values[j]);
          }
        }
      }
      energies[run] = sums;
    }
  }
}

// One block sorts one segment: the targets first, then by falling energy, then the padding.
GRPOJIT_KERNEL(sort_segments, StairArgs) {
  GRPOJIT_TEAM_SHARED u32 keys[kSegmentColumns];
  GRPOJIT_TEAM_SHARED bool is_target[kSegmentColumns];
  const StairRoom& room = args.room;
  const int first = team.block() * kSegmentColumns;
  const int count = smaller(args.columns() - first, kSegmentColumns);
  for (int i = team.rank(); i < count; i += Team::kSize) is_target[i] = false;
  team.sync();
#pragma unroll 8
  for (int row = team.rank(); row < args.rows.count(); row += Team::kSize) {
    const int place = args.batch.tokens[args.rows.token(row)].target - first;
    if (place >= 0 && place < count) is_target[place] = true;
  }
  team.sync();
  for (int run = team.rank(); run < count / kRun; run += Team::kSize) {
    float energies[kRun] = {};
#pragma unroll 4
    for (int slice = 0; slice < args.energy_slices(); ++slice) {
      float part[kRun];
      load_whole_run(room.energies + i64{slice} * args.columns() + first + run * kRun, part);
#pragma unroll
      for (int j = 0; j < kRun; ++j) energies[j] += part[j];
    }
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      const u32 place = run * kRun + j;
      const u32 weight = (is_target[place] ? kTargetBit : 0) | key_of(energies[j]) >> 1;
      keys[place] = (~weight & ~kPlaceMask) | place;
    }
  }
  team.sync();
  sort(team, keys, count);
  for (int i = team.rank(); i < count; i += Team::kSize) {
    const u32 place = keys[i] & kPlaceMask;
    room.places[first + i] = static_cast<u16>(place);
    // The rows are ordered by their mass in the light columns, which this weighs most.
    const float depth = is_target[place] ? 0.0F : static_cast<float>(i) / static_cast<float>(count);
    BFloat16 lightness;
    assign(lightness, depth * depth * depth * depth);
    room.lightness[first + place] = lightness.bits;
    if (i % kGroupColumns == 0)
      room.group_keys[(first + i) / kGroupColumns] = ~keys[i] & ~kPlaceMask;
  }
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

// Sorts by counting, which spreads over the whole GPU: calls `visit(subteam, item, position)` for
// this block's items. Higher keys come first, and ties keep their order.
template <typename Visit>
GRPOJIT_INLINE void rank_keys(Team team, const u32* keys, int count, Visit visit) {
  const GroupTeam subteam(team);
  const int first = team.block() * kRankedPerBlock;
  if (first >= count) return;
  for (int item = first + subteam.index; item < first + kRankedPerBlock;
       item += GroupTeam::kPerTeam) {
    const u32 own = keys[smaller(item, count - 1)];
    int before = 0;
#pragma unroll 16
    for (int other = subteam.rank; other < count; other += GroupTeam::kSize)
      before += keys[other] + (other < item ? 1 : 0) > own ? 1 : 0;
    before = GroupTeam::sum(before);
    if (item < count) visit(subteam, item, before);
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

GRPOJIT_KERNEL(order_groups, StairArgs) {
  const StairRoom& room = args.room;
  if (team.block() == 0) {
    int targets = 0;
    for (int group = team.rank(); group < args.groups(); group += Team::kSize)
      targets += (room.group_keys[group] & kTargetBit) != 0 ? 1 : 0;
    targets = team.sum(targets);
    // A shard may hold no target, and the probe still needs columns.
    if (team.rank() == 0) room.state->target_groups = larger(targets, 1);
  }
  rank_keys(team, room.group_keys, args.groups(), [&](GroupTeam subteam, int group, int position) {
    if (subteam.rank == 0) room.group_positions[group] = position;
    const int first = group * kGroupColumns;
    for (int i = subteam.rank; i < kGroupColumns; i += GroupTeam::kSize) {
      const int id = first / kSegmentColumns * kSegmentColumns + room.places[first + i];
      room.ids[position * kGroupColumns + i] = id < args.vocab ? id : -1;
    }
  });
}

}  // namespace grpojit::kernel
