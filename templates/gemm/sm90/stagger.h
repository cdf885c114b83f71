// Overlaps one consumer warpgroup's epilogue with the other's MMAs. Left alone, the two finish a
// tile together, and the tensor cores idle through both epilogues. So the second warpgroup waits at
// a named barrier, a few k steps before the end of the tile, until the first has issued all of its
// MMAs. The first then runs its epilogue while the second multiplies, and starts the next tile
// while the second runs its own.
#pragma once

#include "templates/gemm/operand_stage.h"

namespace grpojit::kernel {

class Stagger {
 public:
  // The default does not stagger.
  Stagger() = default;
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
  // The k steps by which the first warpgroup gets ahead. Their stages must fit in the ring beside
  // the one that the second still holds as it waits.
  static constexpr int kLead = 3;
  static_assert(kLead < spec::kStages);
  // In shorter tiles the first could reach the barrier twice before the second had reached it once.
  static constexpr int kLeastSteps = 2 * spec::kStages + 1;
  // The wait also stalls the producer. In longer tiles that costs more than the overlap saves.
  static constexpr int kMostSteps = 32;

  int second_waits_at_ = -1;  // A value of k, or -1 if this tile is not staggered.
};

}  // namespace grpojit::kernel
