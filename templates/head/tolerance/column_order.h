// Orders the columns by how many of the sorted rows each needs. An order decides only how much work
// is saved: the cuts keep the tolerance under any.
#pragma once

#include "templates/head/tolerance/basics.h"

namespace grpojit::kernel {

// From the top, a column's key holds whether it is a target, its priority, and its place.
inline constexpr u32 kTargetBit = 1U << 30;
inline constexpr u32 kPlaceMask = kSegmentColumns - 1;

// One block takes one segment of one slice of the rows.
GRPOJIT_KERNEL(weigh_columns, StairArgs) {
  constexpr int kBatch = 4;
  GRPOJIT_TEAM_SHARED float factors[kStairThreads];
  GRPOJIT_TEAM_SHARED int sources[kStairThreads];
  const StairRoom& room = args.room;
  if (args.sorted_count() == 0) return;
  const int slice = team.block() / args.segments();
  const int begin = slice * args.slice_rows();
  const int end = smaller(begin + args.slice_rows(), args.sorted_count());
  const int first_run = team.block() % args.segments() * kSegmentRuns;
  const int end_run = smaller(first_run + kSegmentRuns, args.columns() / kRun);
  auto* term_norms = reinterpret_cast<Run<float>*>(room.term_norms + i64{slice} * args.columns());
  auto* energies = reinterpret_cast<Run<float>*>(room.energies + i64{slice} * args.columns());

#pragma unroll 1
  for (int first = begin; first == begin || first < end; first += kStairThreads) {
    team.sync();
    for (int i = team.rank(); i < kStairThreads && first < end; i += Team::kSize) {
      const int row = room.source_rows[smaller(first + i, end - 1)];
      sources[i] = row;
      factors[i] = first + i < end ? row_factor(args, row) * room.rows[row].input_norm : 0.0F;
    }
    team.sync();
    for (int run = first_run + team.rank(); run < end_run; run += Team::kSize) {
      Run<float> norm = first == begin ? Run<float>{} : term_norms[run];
      Run<float> energy = first == begin ? Run<float>{} : energies[run];
#pragma unroll 1
      for (int i = 0; i < smaller(end - first, kStairThreads); i += kBatch) {
        GradientRun loaded[kBatch];
#pragma unroll
        for (int r = 0; r < kBatch; ++r) loaded[r] = runs_of(args.gradient, sources[i + r])[run];
#pragma unroll
        for (int r = 0; r < kBatch; ++r) {
#pragma unroll
          for (int j = 0; j < kRun; ++j) {
            const float term = to_float(loaded[r].values[j]) * factors[i + r];
            norm.values[j] += abs(term);
            energy.values[j] = fma(term, term, energy.values[j]);
          }
        }
      }
      term_norms[run] = norm;
      energies[run] = energy;
    }
  }
}

// A column comes the earlier, the more slices of rows it will need; the sum of its terms' norms
// settles ties. On the way, `term_norms` become sums from each slice to the end. One thread takes
// one column.
GRPOJIT_KERNEL(key_columns, StairArgs) {
  constexpr int kBatch = 8;
  const StairRoom& room = args.room;
  const int column = team.block() * Team::kSize + team.rank();
  if (column >= args.columns() || args.sorted_count() == 0) return;
  const auto place = [&](int slice) { return i64{slice} * args.columns() + column; };
  float own_budget = squared(args.own_floor) * room.state->typical_energy;
#pragma unroll 16
  for (int slice = 0; slice < args.slices(); ++slice) own_budget += room.energies[place(slice)];
  own_budget *= squared(args.own_share);
  const float budget = squared(args.weight_tolerance) * room.state->typical_energy;

  float norm = 0;
  float energy = 0;
  int own_slices = 0;
  int norm_slices = 0;
#pragma unroll 1
  for (int end = args.slices(); end > 0; end -= kBatch) {
    float norms[kBatch];
    float energies[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      norms[i] = room.term_norms[place(larger(end - 1 - i, 0))];
      energies[i] = room.energies[place(larger(end - 1 - i, 0))];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i >= end) continue;
      norm += norms[i];
      energy += energies[i];
      room.term_norms[place(end - 1 - i)] = norm;
      own_slices += is_within(energy, own_budget) ? 0 : 1;
      norm_slices += is_within(squared(norm), budget) ? 0 : 1;
    }
  }
  room.own_slices[column] = own_slices;
  // In fixed point, it has 6 bits before the point and 12 after.
  const int slices = larger(own_slices, norm_slices);
  const float priority =
      static_cast<float>(slices) + 10 + 0.1F * log(at_least(smaller(norm, 1e30F), 1e-37F));
  room.column_keys[column] = static_cast<u32>(priority * 4096) * kSegmentColumns;
}

// A bitonic sort of a whole segment, in which no thread is idle.
GRPOJIT_INLINE void sort_segment(Team team, u32 (&keys)[kSegmentColumns]) {
  constexpr int kBatch = 4;
#pragma unroll 1
  for (int half = 1; half < kSegmentColumns; half *= 2) {
#pragma unroll 1
    for (int stride = half; stride > 0; stride /= 2) {
      const int flip = stride == half ? 2 * half - 1 : stride;
      for (int first = 0; first < kSegmentColumns / 2; first += kBatch * Team::kSize) {
        int lows[kBatch];
        u32 pairs[kBatch][2];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int pair = first + i * Team::kSize + team.rank();
          lows[i] = 2 * pair - (pair & (stride - 1));
          pairs[i][0] = keys[lows[i]];
          pairs[i][1] = keys[lows[i] ^ flip];
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          keys[lows[i]] = smaller(pairs[i][0], pairs[i][1]);
          keys[lows[i] ^ flip] = larger(pairs[i][0], pairs[i][1]);
        }
      }
      team.sync();
    }
  }
}

// One block sorts one segment: the targets first, and then by falling priority.
GRPOJIT_KERNEL(sort_segments, StairArgs) {
  GRPOJIT_TEAM_SHARED u32 keys[kSegmentColumns];
  GRPOJIT_TEAM_SHARED bool is_target[kSegmentColumns];
  const StairRoom& room = args.room;
  if (args.sorted_count() == 0) return;
  const int first = team.block() * kSegmentColumns;
  const int count = smaller(args.columns() - first, kSegmentColumns);
  for (int i = team.rank(); i < kSegmentColumns; i += Team::kSize) is_target[i] = false;
  team.sync();
  const int rows = args.rows.count();
#pragma unroll 8
  for (int row = team.rank(); row < rows; row += Team::kSize) {
    const int place = room.rows[row].target - first;
    if (place >= 0 && place < count) is_target[place] = true;
  }
  team.sync();
#pragma unroll 8
  for (int place = team.rank(); place < kSegmentColumns; place += Team::kSize) {
    const u32 key = place < count ? room.column_keys[first + place] : 0;
    keys[place] = (~(key | (is_target[place] ? kTargetBit : 0)) & ~kPlaceMask) | place;
  }
  team.sync();
  sort_segment(team, keys);
  for (int i = team.rank(); i < count; i += Team::kSize) {
    room.places[first + i] = static_cast<u16>(keys[i] & kPlaceMask);
    if (i % kGroupColumns == 0)
      room.group_keys[(first + i) / kGroupColumns] = ~keys[i] & ~kPlaceMask;
  }
}

GRPOJIT_KERNEL(order_groups, StairArgs) {
  const StairRoom& room = args.room;
  if (args.sorted_count() == 0) return;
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
