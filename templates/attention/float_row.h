// One head's row as floats, which a team works on together. Each thread keeps to its own runs of
// columns, so only a dot product synchronises.
#pragma once

#include "templates/attention/args.h"
#include "templates/device/runs.h"
#include "templates/device/team.h"

namespace grpojit::kernel {

using RowStorage = Run<float>[kMaxHeadSize / kRun];

// The rows that its functions take have `size` elements of type `element`. They are out of line,
// since a copy at every use would be most of the compile time.
struct FloatRow {
  Run<float>* runs;
  int size;
  Element element;
  Team team;

  // Calls `visit(its floats, column, columns left)` for each of this thread's runs.
  template <typename Visit>
  GRPOJIT_INLINE void for_each_run(Visit visit) const {
#pragma unroll 1
    for (int run = team.rank(); run * kRun < size; run += Team::kSize)
      visit(runs[run].values, run * kRun, size - run * kRun);
  }

  GRPOJIT_OUTLINE void fill(float number) const {
    for_each_run([&](float(&own)[kRun], int /*column*/, int /*left*/) {
      for (float& value : own) value = number;
    });
  }

  GRPOJIT_OUTLINE void load(const char* row) const {
    for_each_run([&](float(&own)[kRun], int column, int left) {
      load_run(row, element, column, left, own);
    });
  }

  GRPOJIT_OUTLINE void multiply(float factor) const {
    for_each_run([&](float(&own)[kRun], int /*column*/, int /*left*/) {
      for (float& value : own) value *= factor;
    });
  }

  GRPOJIT_OUTLINE void store(char* row) const {
    for_each_run([&](const float(&own)[kRun], int column, int left) {
      store_run(row, element, column, left, own);
    });
  }

  GRPOJIT_OUTLINE void add(float factor, const char* row) const {
    for_each_run([&](float(&own)[kRun], int column, int left) {
      float values[kRun];
      load_run(row, element, column, left, values);
#pragma unroll
      for (int i = 0; i < kRun; ++i) own[i] += factor * values[i];
    });
  }

  GRPOJIT_OUTLINE float dot(const char* row) const {
    float sums[kRun] = {};
    for_each_run([&](const float(&own)[kRun], int column, int left) {
      float values[kRun];
      load_run(row, element, column, left, values);
#pragma unroll
      for (int i = 0; i < kRun; ++i) sums[i] += own[i] * values[i];
    });
    float total = 0;
#pragma unroll
    for (const float sum : sums) total += sum;
    return team.reduce(total, [](float a, float b) { return a + b; });
  }
};

}  // namespace grpojit::kernel
