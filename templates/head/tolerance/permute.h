// Copies the GEMMs' operands into their sorted order, and a band of a result out of it.
#pragma once

#include "templates/head/tolerance/basics.h"

namespace grpojit::kernel {

// Columns that are left out count as the mean row. The bounds hold for any vector in its place, so
// a sample of the rows will do. One block takes kGroupColumns of its elements.
GRPOJIT_KERNEL(average_weight, StairArgs) {
  if (args.sorted_count() == 0) return;
  const int samples = smaller(args.vocab, 128);
  const GroupTeam subteam(team);
  for (int i = subteam.index; i < kGroupColumns; i += GroupTeam::kPerTeam) {
    const int column = team.block() * kGroupColumns + i;
    float sum = 0;
#pragma unroll 16
    for (int sample = subteam.rank; sample < samples; sample += GroupTeam::kSize) {
      const auto* row =
          reinterpret_cast<const spec::Model*>(args.weight.row(sample * (args.vocab / samples)));
      sum += column < args.hidden ? to_float(row[column]) : 0.0F;
    }
    spec::Gradient rounded;
    assign(rounded, GroupTeam::sum(sum) / static_cast<float>(samples));
    // A weight that is not finite must spoil no more of the gradient than in the exact GEMM.
    if (subteam.rank == 0)
      args.room.mean_weight[column] = is_finite(to_float(rounded)) ? to_float(rounded) : 0.0F;
  }
}

// Copies a row of the weight, and returns its squared distance from the mean row.
template <bool kWholeRuns>
GRPOJIT_INLINE float copy_weight_row(const StairArgs& args, Warp warp, const char* source,
                                     char* destination) {
  constexpr int kBatch = kWholeRuns ? 4 : 1;
  constexpr int kStep = Warp::kSize * kRun;
  float sum = 0;
#pragma unroll 1
  for (int first = warp.rank * kRun; first < args.hidden; first += kBatch * kStep) {
    float values[kBatch][kRun];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if constexpr (kWholeRuns) {
        const int column = smaller(first + i * kStep, args.hidden - kRun);
        load_whole_run(reinterpret_cast<const spec::Model*>(source) + column, values[i]);
      } else {
        load_run_as<spec::Model>(source, first, args.hidden - first, values[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int column = first + i * kStep;
      if (column >= args.hidden) continue;
      float mean[kRun];
      load_whole_run(args.room.mean_weight + column, mean);
      GradientRun run;
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        sum = fma(values[i][j] - mean[j], values[i][j] - mean[j], sum);
        assign(run.values[j], values[i][j]);
      }
      reinterpret_cast<GradientRun*>(destination)[column / kRun] = run;
    }
  }
  return Warp::sum(sum);
}

// The first two of the mass columns hold a mass's leading and trailing bits, so both of their rows
// are the mean row.
GRPOJIT_KERNEL(sort_weight, StairArgs) {
  const StairRoom& room = args.room;
  if (args.sorted_count() == 0) return;
  for_each_measured_row(team, kMassColumns + args.columns(), [&](Warp warp, int row) {
    const int id = row < kMassColumns ? -1 : room.ids[row - kMassColumns];
    float squares = 0;
    if (id < 0) {
      auto* destination = reinterpret_cast<spec::Gradient*>(room.weight.row(row));
      for (int column = warp.rank; column < args.hidden; column += Warp::kSize)
        assign(destination[column], row < 2 ? room.mean_weight[column] : 0.0F);
    } else if (args.hidden % kRun == 0 && is_whole_run(args.weight.row(id), kRun)) {
      squares = copy_weight_row<true>(args, warp, args.weight.row(id), room.weight.row(row));
    } else {
      squares = copy_weight_row<false>(args, warp, args.weight.row(id), room.weight.row(row));
    }
    if (warp.rank == 0 && row >= kMassColumns) room.distances[row - kMassColumns] = sqrt(squares);
  });
}

// The rows that pass through shared memory together lie side by side there, so that one load
// fetches a column of them all.
inline constexpr int kStagedRows = 8 / sizeof(spec::Gradient);
struct alignas(8) StagedColumn {
  spec::Gradient values[kStagedRows];
};

// Neighbouring threads write neighbouring slots.
GRPOJIT_INLINE int slot_of(int place) { return place % kRun * kSegmentRuns + place / kRun; }

// Writes one group of the staged rows in its sorted place, with its sums.
GRPOJIT_INLINE void write_sorted_group(const StairArgs& args, GroupTeam subteam, int group,
                                       int first_row, const StagedColumn* staged) {
  const StairRoom& room = args.room;
  const bool inside = group < args.groups();
  const bool has_sums = args.grad_hidden.data != nullptr;
  const int position = inside ? room.group_positions[group] : 0;
  float sums[kGroupRuns] = {};  // A `TailSums` for each row.
#pragma unroll 1
  for (int run = subteam.rank; inside && run < kGroupRuns; run += GroupTeam::kSize) {
    const Run<u16> places =
        reinterpret_cast<const Run<u16>*>(room.places)[group * kGroupRuns + run];
    float distances[kRun] = {};
    if (has_sums) load_whole_run(room.distances + position * kGroupColumns + run * kRun, distances);
    GradientRun sorted[kStagedRows];
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      const StagedColumn column = staged[slot_of(places.values[j])];
#pragma unroll
      for (int r = 0; r < kStagedRows; ++r) {
        sorted[r].values[j] = column.values[r];
        sums[2 * r] += to_float(column.values[r]);
        sums[2 * r + 1] = fma(abs(to_float(column.values[r])), distances[j], sums[2 * r + 1]);
      }
    }
#pragma unroll
    for (int r = 0; r < kStagedRows; ++r) {
      if (first_row + r < args.rows.limit)
        runs_of(room.gradient, first_row + r)[(position + 1) * kGroupRuns + run] = sorted[r];
    }
  }
  subteam.store_sums(sums, &room.sums[i64{position} * room.row_pitch + first_row].mass,
                     inside && has_sums ? 2 * kStagedRows : 0);
}

// One block takes one segment of some sorted rows. It loads the next few while it writes those in
// shared memory. The weight gradient's GEMM reads whole steps of rows, so those past the last are
// zeroed.
GRPOJIT_KERNEL(sort_gradient, StairArgs) {
  static_assert(kMassColumns == kGroupColumns);
  constexpr int kSegmentGroups = kSegmentColumns / kGroupColumns;
  constexpr int kRunsEach = kSegmentRuns / Team::kSize;
  GRPOJIT_TEAM_SHARED StagedColumn staged[kSegmentColumns];
  GRPOJIT_TEAM_SHARED int sources[kSortedRowsPerBlock];
  const int count = args.sorted_count();
  const int segment = team.block() % args.segments();
  const int begin = team.block() / args.segments() * kSortedRowsPerBlock;
  if (begin >= round_up(count, kCutRowStep)) return;
  for (int i = team.rank(); i < kSortedRowsPerBlock; i += Team::kSize)
    sources[i] = begin + i < count ? args.room.source_rows[begin + i] : -1;
  team.sync();

  GradientRun loaded[kRunsEach][kStagedRows];
  const auto load = [&](int first) {
    for (int i = 0; i < kRunsEach; ++i) {
      const int run = segment * kSegmentRuns + i * Team::kSize + team.rank();
#pragma unroll
      for (int r = 0; r < kStagedRows; ++r) {
        const int source = sources[first + r];
        loaded[i][r] = {};
        if (source >= 0 && run < args.columns() / kRun)
          loaded[i][r] = runs_of(args.gradient, source)[run];
      }
    }
  };
  load(0);
  const GroupTeam subteam(team);
#pragma unroll 1
  for (int first = 0; first < kSortedRowsPerBlock; first += kStagedRows) {
    for (int i = 0; i < kRunsEach; ++i) {
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        StagedColumn column;
#pragma unroll
        for (int r = 0; r < kStagedRows; ++r) column.values[r] = loaded[i][r].values[j];
        staged[j * kSegmentRuns + i * Team::kSize + team.rank()] = column;
      }
    }
    team.sync();
    if (first + kStagedRows < kSortedRowsPerBlock) load(first + kStagedRows);
#pragma unroll 1
    for (int group = subteam.index; group < kSegmentGroups; group += GroupTeam::kPerTeam)
      write_sorted_group(args, subteam, segment * kSegmentGroups + group, begin + first, staged);
    team.sync();
  }
}

// One block takes one row.
GRPOJIT_KERNEL(scatter_band, BandArgs) {
  const int id = args.ids[team.block()];
  if (id < 0) return;
  char* destination = args.destination.row(id);
  for (int column = team.rank() * kRun; column < args.hidden; column += Team::kSize * kRun) {
    const int count = args.hidden - column;
    float values[kRun] = {};
    float base[kRun] = {};
    if (args.band.data != nullptr)
      load_run_as<float>(args.band.row(team.block()), column, count, values);
    if (args.add) load_run_as<float>(destination, column, count, base);
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] += base[i];
    store_run(destination, args.destination.element, column, count, values);
  }
}

}  // namespace grpojit::kernel
