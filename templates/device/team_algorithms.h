// Algorithms that a whole team runs together.
#pragma once

#include "templates/device/team.h"

namespace grpojit::kernel {

// Calls `visit(index, chosen, chosen indices before it)` for each index of [begin, end), and
// returns how many were chosen.
template <typename Choose, typename Visit>
GRPOJIT_INLINE int enumerate(Team team, int begin, int end, Choose choose, Visit visit) {
  int before = 0;
  for (int base = begin; base < end; base += Team::kSize) {
    const int index = base + team.rank();
    const bool chosen = index < end && choose(index);
    int in_pass = 0;
    const int order = before + team.exclusive_sum(chosen ? 1 : 0, in_pass);
    before += in_pass;
    if (index < end) visit(index, chosen, order);
  }
  return before;
}

// A bitonic sort, in the form whose comparisons all ascend, so that any count works. The team must
// have synchronised since the keys were written.
template <typename Key>
GRPOJIT_INLINE void sort(Team team, Key* keys, int count) {
  const auto end = static_cast<u32>(count);
#pragma unroll 1
  for (u32 half = 1; half < end; half *= 2) {
#pragma unroll 1
    for (u32 stride = half; stride > 0; stride /= 2) {
      const u32 flip = stride == half ? 2 * half - 1 : stride;
#pragma unroll 1
      for (u32 low = team.rank(); low < end; low += Team::kSize) {
        const u32 high = low ^ flip;
        if (high < low || high >= end) continue;
        const Key first = keys[low];
        const Key second = keys[high];
        keys[low] = smaller(first, second);
        keys[high] = larger(first, second);
      }
      team.sync();
    }
  }
}

}  // namespace grpojit::kernel
