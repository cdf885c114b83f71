// Deals the tiles of a product to persistent clusters. The blocks of a cluster take tiles that
// lie one above the other, and so need the same columns of the second operand.
#pragma once

#include "templates/cuda/async.h"

namespace grpojit::kernel {

// An [m, k] matrix times a [k, n] one.
struct Extent {
  int m;
  int n;
  int k;
};

struct Tile {
  int row;
  int column;
};

// Sweeps all columns with `group` stacks of tiles at a time, so that a wave's operands share L2.
template <int kRows, int kColumns>
struct TileSchedule {
  int cluster = cluster_size();
  int clusters = static_cast<int>(gridDim.x) / cluster;
  int stacks;
  int across;

  explicit TileSchedule(const Extent& extent)
      : stacks(ceil_div(extent.m, kRows * cluster)), across(ceil_div(extent.n, kColumns)) {}

  // How many tiles every block has.
  int full_waves() const { return stacks * across / clusters; }

  template <typename Visit>
  GRPOJIT_INLINE void for_each(int group, Visit visit) const {
#pragma unroll 1
    for (int index = static_cast<int>(blockIdx.x) / cluster; index < stacks * across;
         index += clusters) {
      const int first_stack = index / (group * across) * group;
      const int height = smaller(group, stacks - first_stack);
      const int within = index - first_stack * across;
      const int stack = first_stack + within % height;
      visit(Tile{(stack * cluster + cluster_rank()) * kRows, within / height * kColumns});
    }
  }
};

}  // namespace grpojit::kernel
