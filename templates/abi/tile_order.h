// Deals the tiles of a product to persistent clusters. The blocks of a cluster take tiles that
// lie one above the other, and so need the same columns of the second operand. The tests check
// this on the host.
#pragma once

#include "templates/abi/product.h"

namespace grpojit::abi {

// An [m, k] matrix times a [k, n] one.
struct Extent {
  int m;
  int n;
  int k;
};

// A block's tile, or one of its `parts`, which sums over [k_begin, k_end) only.
struct Tile {
  int row;
  int column;
  int k_begin;
  int k_end;
  int parts = 1;
  int part = 0;
  int split_index = 0;  // Among the blocks' tiles that have several parts.
};

// Into how many parts along k to cut `tiles`, which are too few for a wave, so that they end
// soonest. There is room for the sums of `room` parts.
constexpr int parts_to_fill_waves(int tiles, int clusters, int steps, int room) {
  // In steps: what it takes to store a part's sums, and to read one part's back.
  constexpr int kStoreCost = 8;
  constexpr int kReadCost = 2;
  int best = 1;
  int least = steps;
  for (int parts = 2; tiles > 0 && parts <= most_parts(steps) && tiles * parts <= room; ++parts) {
    const int cost =
        ceil_div(tiles * parts, clusters) * (steps / parts + kStoreCost) + parts * kReadCost;
    if (cost >= least) continue;
    least = cost;
    best = parts;
  }
  return best;
}

// Sweeps all columns with `group` stacks of tiles at a time, so that a wave's operands share L2.
// Given room, it cuts up the tiles of a last wave that is part empty. Which those are, and their
// parts, follow from neither the group nor the tile's width, so every config gives the same bits.
template <int kRows, int kColumns>
class TileOrder {
 public:
  constexpr TileOrder(const Extent& extent, int blocks, int cluster, int split_room)
      : k_(extent.k),
        cluster_(cluster),
        clusters_(blocks / cluster),
        across_(ceil_div(extent.n, kColumns)),
        whole_(ceil_div(extent.m, kRows * cluster) * across_) {
    if (split_room == 0) return;
    const int wide_across = ceil_div(extent.n, kSplitTileColumns);
    const int wide = whole_ / across_ * wide_across;
    const int kept = wide - wide % clusters_;
    parts_ = parts_to_fill_waves(wide - kept, clusters_, steps(), split_room / cluster);
    if (parts_ == 1) return;
    split_ =
        whole_ - kept / wide_across * across_ - kept % wide_across * (kSplitTileColumns / kColumns);
    whole_ -= split_;
  }

  constexpr int clusters() const { return clusters_; }

  // Every cluster takes at least this many.
  constexpr i64 common_steps() const {
    return i64{whole_ / clusters_} * steps() + split_ * parts_ / clusters_ * (steps() / parts_);
  }

  template <typename Visit>
  constexpr void for_each(int block, int group, Visit visit) const {
    for (int index = block / cluster_; index < whole_ + split_ * parts_; index += clusters_)
      visit(tile_at(index, block % cluster_, group));
  }

 private:
  constexpr int steps() const { return ceil_div(k_, kBoxSide); }

  constexpr Tile tile_at(int index, int rank, int group) const {
    Tile tile{0, 0, 0, k_};
    if (split_ > 0 && index >= whole_) {
      tile.parts = parts_;
      tile.part = (index - whole_) / split_;
      index -= tile.part * split_;
      tile.split_index = (index - whole_) * cluster_ + rank;
      tile.k_begin = steps() * tile.part / parts_ * kBoxSide;
      tile.k_end = steps() * (tile.part + 1) / parts_ * kBoxSide;
    }
    // Stacks that have a split tile are taken one at a time.
    const int grouped = whole_ / across_;
    const int height_of_group = index < grouped * across_ ? group : 1;
    const int first_stack = index / (height_of_group * across_) * height_of_group;
    const int height = larger(smaller(height_of_group, grouped - first_stack), 1);
    const int within = index - first_stack * across_;
    tile.row = ((first_stack + within % height) * cluster_ + rank) * kRows;
    tile.column = within / height * kColumns;
    return tile;
  }

  int k_;
  int cluster_;
  int clusters_;
  int across_;
  int whole_;
  int split_ = 0;
  int parts_ = 1;
};

}  // namespace grpojit::abi
