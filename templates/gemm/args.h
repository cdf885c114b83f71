// What the main loops need of any GEMM. An epilogue's `Args` derive from `GemmArgs`.
#pragma once

#include "templates/device/tile_layout.h"

namespace grpojit::abi {

constexpr int product_threads(int tile_rows) { return (tile_rows / kBoxSide + 1) * 128; }

constexpr int product_shared_bytes(int tile_rows, int tile_columns, int stages) {
  const int operands = (tile_rows + tile_columns) / kBoxSide * kBoxBytes * stages;
  const int stores = tile_rows / kStoreBoxRows * 2 * kStoreBoxBytes;
  // Two barriers for each stage. Six more words hold Hopper's tile mailbox, or the barriers and
  // the address of Blackwell's accumulators.
  return operands + stores + (2 * stages + 6) * 8;
}

// What the clusters of a Hopper GEMM share. All are 0 between launches.
struct SchedulerCounters {
  int claimed;      // Tiles.
  int started;      // Clusters.
  int finished;     // Clusters.
  int members;      // The clusters that keep pace with each other.
  int arrivals[2];  // At their even and odd meetings.
};

// The split-K workspace.
struct SplitRoom {
  float* sums;
  int* arrivals;  // Of each warp's rows of each tile. They start at 0.
  int tiles;      // How many tiles of sums fit.
};

inline constexpr int kSplitTileRows = 128;
inline constexpr int kSplitTileColumns = 256;
inline constexpr int kSplitTileWarps = kSplitTileRows / kStoreBoxRows;

// The largest split-K factor. A shorter split would spend too much of its time on its sums.
constexpr int most_splits(int steps) { return smaller(steps / 24, 32); }

struct GemmArgs {
  TensorMap a;
  TensorMap b;
  TensorMap out;
  TensorMap partial_out;
  int group;  // How many row tiles advance together, to share operands in L2.
  int pace;   // The steps along k between the clusters' meetings; 0 for none.
  SchedulerCounters* scheduler;
  SplitRoom split;
  Field partial;     // The fp32 sums, which `partial_out` maps.
  bool add_partial;  // Otherwise they are overwritten.
};

}  // namespace grpojit::abi
