// The order in which a persistent GEMM's clusters take its tiles. The blocks of a cluster take a
// stack of tiles, one above the other, which share a multicast tile of B. The tests check this on
// the host.
#pragma once

#include "templates/gemm/args.h"

namespace grpojit::abi {

// An [m, k] matrix times a [k, n] one.
struct Extent {
  int m;
  int n;
  int k;
};

// A block's unit of work: an output tile, or under split-K its range [k_begin, k_end) of k.
struct Tile {
  int row;
  int column;
  int k_begin;
  int k_end;
  int splits = 1;
  int split = 0;
  int slot = 0;  // The tile's place in the split-K workspace.
};

// The split-K factor with which `tiles`, too few to fill a wave, end soonest. The workspace holds
// `room` tiles of partial sums.
constexpr int splits_to_fill_waves(int tiles, int clusters, int steps, int room) {
  // In k steps: the time to store one split's partial sums, and to read them back.
  constexpr int kStoreCost = 8;
  constexpr int kReadCost = 2;
  int best = 1;
  int least = steps;
  for (int splits = 2; tiles > 0 && splits <= most_splits(steps) && tiles * splits <= room;
       ++splits) {
    const int cost =
        ceil_div(tiles * splits, clusters) * (steps / splits + kStoreCost) + splits * kReadCost;
    if (cost >= least) continue;
    least = cost;
    best = splits;
  }
  return best;
}

// A grouped rasterisation: it sweeps all columns with `group` stacks at a time, so that a wave's
// operands share L2. Given a workspace, the tiles of a last wave that is part empty are split-K.
// Which those are, and their splits, follow from neither the group nor the tile's width, so every
// config gives the same bits.
template <int kRows, int kColumns>
class TileOrder {
 public:
  constexpr TileOrder(const Extent& extent, int blocks, int cluster, int split_room)
      : k_(extent.k),
        cluster_(cluster),
        clusters_(blocks / cluster),
        across_(ceil_div(extent.n, kColumns)),
        whole_tiles_(ceil_div(extent.m, kRows * cluster) * across_) {
    if (split_room == 0) return;
    const int wide_across = ceil_div(extent.n, kSplitTileColumns);
    const int wide = whole_tiles_ / across_ * wide_across;
    const int kept = wide - wide % clusters_;
    splits_ = splits_to_fill_waves(wide - kept, clusters_, steps(), split_room / cluster);
    if (splits_ == 1) return;
    split_tiles_ = whole_tiles_ - kept / wide_across * across_ -
                   kept % wide_across * (kSplitTileColumns / kColumns);
    whole_tiles_ -= split_tiles_;
  }

  // The units of work: stacks of whole tiles, and then the splits of the others.
  constexpr int count() const { return whole_tiles_ + split_tiles_ * splits_; }

  // The static schedule, in which cluster c takes every unit whose index is c modulo their number.
  template <typename Visit>
  constexpr void for_each(int block, int group, Visit visit) const {
    for (int index = block / cluster_; index < count(); index += clusters_)
      visit(tile_at(index, block % cluster_, group));
  }

  // The share of a unit that falls to the block of this rank in its cluster.
  constexpr Tile tile_at(int index, int rank, int group) const {
    Tile tile{0, 0, 0, k_};
    if (split_tiles_ > 0 && index >= whole_tiles_) {
      tile.splits = splits_;
      tile.split = (index - whole_tiles_) / split_tiles_;
      index -= tile.split * split_tiles_;
      tile.slot = (index - whole_tiles_) * cluster_ + rank;
      tile.k_begin = steps() * tile.split / splits_ * kBoxSide;
      tile.k_end = steps() * (tile.split + 1) / splits_ * kBoxSide;
    }
    // Stacks that have a split tile are taken one at a time.
    const int grouped = whole_tiles_ / across_;
    const int height_of_group = index < grouped * across_ ? group : 1;
    const int first_stack = index / (height_of_group * across_) * height_of_group;
    const int height = larger(smaller(height_of_group, grouped - first_stack), 1);
    const int within = index - first_stack * across_;
    tile.row = ((first_stack + within % height) * cluster_ + rank) * kRows;
    tile.column = within / height * kColumns;
    return tile;
  }

 private:
  constexpr int steps() const { return ceil_div(k_, kBoxSide); }

  int k_;
  int cluster_;
  int clusters_;
  int across_;
  int whole_tiles_;
  int split_tiles_ = 0;
  int splits_ = 1;
};

}  // namespace grpojit::abi
