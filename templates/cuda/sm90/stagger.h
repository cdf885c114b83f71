// The first warpgroup takes a short tile's last steps before the second does, so that each
// multiplies during the other's epilogue.
#pragma once

#include "templates/cuda/operand_stage.h"

namespace grpojit::kernel {

class Stagger {
 public:
  Stagger(const Extent& extent, const Tile& tile) {
    const int steps = ceil_div(tile.k_end - tile.k_begin, kBoxSide);
    const bool has_second = kRowBoxes > 1 && tile.row + kBoxSide < extent.m;
    if (has_second && steps >= kLeastSteps && steps <= kMostSteps)
      second_waits_at_ = tile.k_begin + (steps - kLead) * kBoxSide;
  }

  GRPOJIT_INLINE void before_step(int row_box, int k) const {
    if (row_box == 1 && k == second_waits_at_) asm volatile("bar.sync 1, 256;" ::: "memory");
  }
  GRPOJIT_INLINE void after_steps(int row_box) const {
    if (row_box == 0 && second_waits_at_ >= 0) asm volatile("bar.arrive 1, 256;" ::: "memory");
  }

 private:
  // The second still holds the stage before the one that it waits at.
  static constexpr int kLead = 3;
  static_assert(kLead < spec::kStages);
  // With fewer, the first could signal twice before the second had waited once.
  static constexpr int kLeastSteps = 2 * spec::kStages + 1;
  // The wait also holds up the loads, which a longer tile's epilogue does not repay.
  static constexpr int kMostSteps = 32;

  int second_waits_at_ = -1;  // A value of k.
};

}  // namespace grpojit::kernel
