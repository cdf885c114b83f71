// Chooses where the two GEMMs stop. What is left out is bounded by the triangle inequality, so no
// signs or directions can make it larger. It is weighed against a lower bound of the gradient's
// norm, which a small probing GEMM has measured, so no cancellation can make that smaller.
#pragma once

#include "templates/head/tolerance/basics.h"

namespace grpojit::kernel {

// Covers the rounding of a probe's result.
inline constexpr float kProbeMargin = 0.99F;

// Level 0 is the groups that hold targets, which every row keeps. The others share the rest evenly.
GRPOJIT_INLINE int first_group_of(const StairArgs& args, int level) {
  const int targets = args.room.state->target_groups;
  const int each = ceil_div(args.groups() - targets, kCutLevels - 1);
  return level == 0 ? 0 : smaller(targets + (level - 1) * each, args.groups());
}

GRPOJIT_INLINE TailSums& tail_of(const StairArgs& args, int level, int row) {
  return args.room.tails[i64{level} * args.room.row_pitch + row];
}

// Calls `visit(row)` for this block's share of the sorted rows.
template <typename Visit>
GRPOJIT_INLINE void for_each_row_of_block(const StairArgs& args, Team team, int block, int rows,
                                          Visit visit) {
  const int end = smaller((block + 1) * rows, args.sorted_count());
  for (int row = block * rows + team.rank(); row < end; row += Team::kSize) visit(row);
}

GRPOJIT_KERNEL(sum_levels, StairArgs) {
  const int level = team.block() % kCutLevels;
  const int first = first_group_of(args, level);
  const int end = first_group_of(args, level + 1);
  for_each_row_of_block(args, team, team.block() / kCutLevels, kStairThreads, [&](int row) {
    TailSums total{};
#pragma unroll 8
    for (int group = first; group < end; ++group) {
      const TailSums sums = args.room.sums[i64{group} * args.room.row_pitch + row];
      total.mass += sums.mass;
      total.spread += sums.spread;
    }
    total.spread *= row_factor(args, args.room.source_rows[row]);
    tail_of(args, level, row) = total;
  });
}

GRPOJIT_INLINE void write_mass(const StairArgs& args, int row, float mass) {
  GradientRun run{};
  assign(run.values[0], mass);
  assign(run.values[1], mass - to_float(run.values[0]));
  runs_of(args.room.gradient, row)[0] = run;
}

GRPOJIT_INLINE int columns_up_to(const StairArgs& args, int level) {
  return kMassColumns + first_group_of(args, level) * kGroupColumns;
}

// The rows with the heavier tails hold nearly all of the norm, so the probe leaves the others out.
GRPOJIT_INLINE bool is_probed(const StairArgs& args, int row) {
  return args.bounds_each_row || row / args.band_rows * args.band_rows * 2 < args.sorted_count();
}

// Turns the levels' sums into tails, and sets the hidden gradient's GEMM to probe with level 0.
GRPOJIT_KERNEL(cut_probe, StairArgs) {
  constexpr int kBatch = 16;
  for_each_row_of_block(args, team, team.block(), kStairThreads, [&](int row) {
    TailSums tail{};
#pragma unroll 1
    for (int first = kCutLevels - kBatch; first >= 0; first -= kBatch) {
      TailSums loaded[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) loaded[i] = tail_of(args, first + i, row);
#pragma unroll
      for (int i = kBatch - 1; i >= 0; --i) {
        tail = {tail.mass + loaded[i].mass, tail.spread + loaded[i].spread};
        tail_of(args, first + i, row) = tail;
      }
    }
    // The ranks' multiples of the mean row cancel, so a rank must not count its own in the norm.
    write_mass(args, row, tail_of(args, 1, row).mass - (args.sharded ? tail.mass : 0.0F));
    for (int run = 1; run < kMassColumns / kRun; ++run) runs_of(args.room.gradient, row)[run] = {};
    if (row % args.band_rows == 0)
      args.room.hidden_cuts[row / args.band_rows] =
          columns_up_to(args, is_probed(args, row) ? 1 : 0);
  });
}

GRPOJIT_KERNEL(measure_hidden_probe, StairArgs) {
  const StairRoom& room = args.room;
  for_each_measured_row(team, args.sorted_count(), [&](Warp warp, int row) {
    if (!is_probed(args, row)) {
      if (warp.rank == 0) room.least_norms[row] = 0;
      return;
    }
    const Token token = args.batch.tokens[room.tokens[row]];
    const float squares = squared_norm(
        warp, args.grad_hidden.at(token.sequence, token.position), args.grad_hidden.element,
        args.hidden, room.rows[room.source_rows[row]].importance / room.state->unit);
    if (warp.rank != 0) return;
    room.least_norms[row] =
        larger(kProbeMargin * sqrt(squares) - tail_of(args, 1, row).spread, 0.0F);
  });
}

// One block takes one band of rows, which has its share of the budget.
GRPOJIT_KERNEL(cut_hidden, StairArgs) {
  const StairRoom& room = args.room;
  const int count = args.sorted_count();
  const int rows = smaller(count - team.block() * args.band_rows, args.band_rows);
  if (rows <= 0) return;
  float budget = 0;
#pragma unroll 8
  for (int row = team.rank(); row < count; row += Team::kSize)
    budget += squared(args.hidden_tolerance * room.least_norms[row]);
  budget = team.sum(budget) * static_cast<float>(rows) / static_cast<float>(count);

  const int level = 1 + partition_point(kCutLevels - 1, [&](int index) {
                      float error = 0;
                      for_each_row_of_block(args, team, team.block(), args.band_rows, [&](int row) {
                        const float own = squared(tail_of(args, index + 1, row).spread);
                        const float own_budget =
                            squared(args.hidden_tolerance * room.least_norms[row]);
                        if (!args.bounds_each_row) {
                          error += own;
                        } else if (own != 0 && !is_within(own, own_budget)) {
                          error = infinity();
                        }
                      });
                      return is_within(team.sum(error), budget);
                    });
  for_each_row_of_block(args, team, team.block(), args.band_rows, [&](int row) {
    write_mass(args, row, level < kCutLevels ? tail_of(args, level, row).mass : 0.0F);
  });
  if (team.rank() == 0) room.hidden_cuts[team.block()] = columns_up_to(args, level);
}

GRPOJIT_KERNEL(measure_weight_probe, StairArgs) {
  const StairRoom& room = args.room;
  if (args.sorted_count() == 0) return;
  for_each_measured_row(team, args.probe_columns(), [&](Warp warp, int row) {
    const float squares = squared_norm(warp, room.band.row(row), Element::kF32, args.hidden,
                                       kProbeMargin / room.state->unit);
    if (warp.rank == 0) room.probe_norms[row] = squares;
  });
}

// Each id has an equal share of the budget. One warp takes one group of them.
GRPOJIT_KERNEL(cut_weight, StairArgs) {
  const StairRoom& room = args.room;
  const int count = args.sorted_count();
  if (count == 0) return;
  float probed = 0;
  for (int i = team.rank(); i < args.probe_columns(); i += Team::kSize)
    probed += room.probe_norms[i];
  const float budget =
      squared(args.weight_tolerance) * team.sum(probed) / static_cast<float>(args.vocab);
  for_each_measured_row(team, round_up(args.groups(), args.band_groups), [&](Warp warp, int group) {
    int slices = group < room.state->target_groups ? args.slices() : 0;
    for (int i = warp.rank; i < kGroupColumns && group < args.groups(); i += Warp::kSize) {
      const int id = room.ids[group * kGroupColumns + i];
      if (id < 0) continue;
      const int for_norm = partition_point(args.slices(), [&](int slice) {
        return is_within(squared(room.term_norms[i64{slice} * args.columns() + id]), budget);
      });
      slices = larger(slices, larger(for_norm, room.own_slices[id]));
    }
    slices = Warp::maximum(slices);
    if (warp.rank == 0) room.weight_cuts[group] = smaller(slices * args.slice_rows(), count);
  });
}

// Adds this chunk to the call's count of the work, in rows of a whole GEMM.
GRPOJIT_KERNEL(tally_work, StairArgs) {
  const StairRoom& room = args.room;
  const int count = args.sorted_count();
  const int bands = args.grad_hidden.data == nullptr ? 0 : ceil_div(count, args.band_rows);
  double hidden = 0;
  for (int band = team.rank(); band < bands; band += Team::kSize) {
    hidden += 1.0 * (kMassColumns + args.columns() - room.hidden_cuts[band]) *
              smaller(count - band * args.band_rows, args.band_rows);
  }
  double weight = 0;
  const int groups = args.scaled_inputs.data == nullptr || count == 0 ? 0 : args.groups();
  for (int first = team.rank() * args.band_groups; first < groups;
       first += Team::kSize * args.band_groups) {
    const int end = smaller(first + args.band_groups, groups);
    int kept = 0;
    for (int group = first; group < end; ++group) kept = larger(kept, room.weight_cuts[group]);
    weight += 1.0 * (count - kept) * (end - first) * kGroupColumns;
  }
  hidden = team.sum(hidden);
  weight = team.sum(weight);
  if (team.rank() != 0) return;
  WorkTally& tally = args.batch.summary->work;
  if (args.starts_tally) tally = {};
  tally.rows += args.rows.count();
  tally.left_out[0] += static_cast<float>(hidden / args.columns());
  tally.left_out[1] += static_cast<float>(weight / args.columns());
}

}  // namespace grpojit::kernel
