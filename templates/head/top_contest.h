// Whether a row's target has its largest logit, with a tie going to the lower id as in argmax.
#pragma once

#include "templates/device/portability.h"
#include "templates/head/abi/batch.h"

namespace grpojit::kernel {

// The next float, or from 0 the least normal one, which no unit flushes back to 0.
GRPOJIT_INLINE float next_above(float x) {
  if (x == 0) return 0x1p-126F;
  if (!(x < infinity())) return x;
  return bit_cast<float>(bit_cast<int>(x) + (x > 0 ? 1 : -1));
}

struct TopContest {
  float before = -infinity();
  float target = -infinity();
  float after = -infinity();

  GRPOJIT_INLINE void add(float y, int column, int target_column) {
    before = at_least(column < target_column ? y : before, before);
    target = column == target_column ? y : target;
    after = at_least(column > target_column ? y : after, after);
  }

  // `highest` takes the maximum over the threads that share the row.
  template <typename Highest>
  GRPOJIT_INLINE void reduce(Highest highest) {
    before = highest(before);
    target = highest(target);
    after = highest(after);
  }

  // As in `RowExtras`. On which side a target in another shard lies is settled later.
  GRPOJIT_INLINE float to_beat(int target_column) const {
    return target_column == kForeign ? before : at_least(next_above(before), after);
  }
};

}  // namespace grpojit::kernel
