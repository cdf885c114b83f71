// What the staircase kernels share.
#pragma once

#include "templates/device/runs.h"
#include "templates/device/team.h"
#include "templates/head/abi/staircase.h"
#include "templates/head/tokens.h"

namespace grpojit::kernel {

using GradientRun = Run<spec::Gradient>;
inline constexpr int kGroupRuns = kGroupColumns / kRun;
inline constexpr int kSegmentRuns = kSegmentColumns / kRun;

// Neighbouring threads that work on one item: kMost of them on a GPU, and one on the CPU.
template <int kMost>
struct Subteam {
  static constexpr int kSize = smaller(Team::kSize, kMost);
  static constexpr int kPerTeam = Team::kSize / kSize;

  int index;
  int rank;

  explicit Subteam(Team team) : index(team.rank() / kSize), rank(team.rank() % kSize) {}

#ifdef __CUDA_ARCH__
  // Every subteam of a warp must call these.
  template <typename T>
  static T sum(T value) {
    return warp_sum<kSize>(value);
  }
  static int maximum(int value) {
    return warp_reduce<kSize>(value, [](int a, int b) { return larger(a, b); });
  }
  // Stores the first `count` sums.
  GRPOJIT_INLINE void store_sums(float (&values)[kMost], float* sums, int count) const {
    const float own = reduce_scatter(values, [](float a, float b) { return a + b; });
    if (rank < count) sums[rank] = own;
  }
#else
  template <typename T>
  static T sum(T value) {
    return value;
  }
  static int maximum(int value) { return value; }
  void store_sums(float (&values)[kMost], float* sums, int count) const {
    for (int i = 0; i < count; ++i) sums[i] = values[i];
  }
#endif
};

using Warp = Subteam<32>;
using GroupTeam = Subteam<kGroupRuns>;

GRPOJIT_INLINE bool is_finite(float x) { return abs(x) <= kLargestFloat; }

GRPOJIT_INLINE float squared(float x) { return x * x; }

// Orders floats by their size, with NaN above all. It leaves the top bit free.
GRPOJIT_INLINE u32 key_of(float x) { return bit_cast<u32>(x) & 0x7fffffffU; }

// A workspace matrix's rows are aligned, and padded to whole groups.
GRPOJIT_INLINE GradientRun* runs_of(const Field& matrix, int row) {
  return reinterpret_cast<GradientRun*>(matrix.row(row));
}

// Takes a row of the stored gradient to units.
GRPOJIT_INLINE float row_factor(const StairArgs& args, int row) {
  return abs(args.row_scales[row]) * args.room.rows[row].importance / args.room.state->unit;
}

// The squared norm of `factor` times a row. The whole warp calls it.
GRPOJIT_INLINE float squared_norm(Warp warp, const char* row, Element element, int columns,
                                  float factor) {
  float sum = 0;
#pragma unroll 4
  for (int column = warp.rank * kRun; column < columns; column += Warp::kSize * kRun) {
    float values[kRun];
    load_run(row, element, column, columns - column, values);
#pragma unroll
    for (const float value : values) sum = fma(value * factor, value * factor, sum);
  }
  return Warp::sum(sum);
}

// Calls `visit(warp, row)` for each of this block's rows below `count`.
template <typename Visit>
GRPOJIT_INLINE void for_each_measured_row(Team team, int count, Visit visit) {
  const Warp warp(team);
  const int first = team.block() * kMeasuredRowsPerBlock;
#pragma unroll 1
  for (int row = first + warp.index; row < smaller(count, first + kMeasuredRowsPerBlock);
       row += Warp::kPerTeam)
    visit(warp, row);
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

// An error that is NaN, or a budget that has overflowed or underflowed, leaves nothing out.
GRPOJIT_INLINE bool is_within(float squared_error, float squared_budget) {
  return squared_error <= squared_budget && squared_budget >= 1e-30F && is_finite(squared_budget);
}

}  // namespace grpojit::kernel
