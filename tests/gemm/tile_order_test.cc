// The order in which a persistent product takes its tiles, walked on the host.

#include "templates/gemm/tile_order.h"

#include <map>
#include <random>
#include <set>

#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

using abi::Extent;
using abi::kBoxSide;
using abi::Tile;

struct Grid {
  int blocks = 132;
  int cluster = 2;
  int room = 528;
};

// For each strip of 128 rows by 128 columns, the values of k at which its splits start.
using Cuts = std::map<std::pair<int, int>, std::set<int>>;

struct Walk {
  Cuts cuts;
  int64_t covered = 0;  // Steps, summed over the strips.
  int64_t longest = 0;  // The steps of the busiest block.
};

template <int kColumns>
Walk walk(const Extent& extent, const Grid& grid, int group) {
  const abi::TileOrder<abi::kSplitTileRows, kColumns> order(extent, grid.blocks, grid.cluster,
                                                            grid.room);
  Walk result;
  std::set<int> slots;
  for (int block = 0; block < grid.blocks; ++block) {
    int64_t taken = 0;
    order.for_each(block, group, [&](Tile tile) {
      const int steps = abi::ceil_div(tile.k_end - tile.k_begin, kBoxSide);
      taken += steps;
      if (tile.splits > 1) {
        const int slot = tile.slot * tile.splits + tile.split;
        EXPECT_TRUE(slots.insert(slot).second);
        EXPECT_LT(slot * kColumns, grid.room * abi::kSplitTileColumns);
        EXPECT_LT(tile.slot, grid.room);
      }
      const int end = std::min(tile.column + kColumns, extent.n);
      for (int column = tile.column; tile.row < extent.m && column < end; column += 128) {
        EXPECT_TRUE(result.cuts[std::pair(tile.row, column)].insert(tile.k_begin).second);
        result.covered += steps;
      }
    });
    result.longest = std::max(result.longest, taken);
  }
  return result;
}

TEST(TileOrder, TakesEveryStepOnceAndCutsAlikeUnderEveryConfig) {
  std::mt19937 random(5);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  int with_splits = 0;
  for (int i = 0; i < 200; ++i) {
    const Extent extent{up_to(3000) - 1, 8 * up_to(300), up_to(60000)};
    const int cluster = up_to(2);
    const Grid grid{cluster * up_to(70), cluster, up_to(600) - 1};
    SCOPED_TRACE(concat(extent.m, " ", extent.n, " ", extent.k, " on ", grid.blocks));
    const Walk wide = walk<256>(extent, grid, up_to(16));
    const int strips = abi::ceil_div(extent.m, 128) * abi::ceil_div(extent.n, 128);
    ASSERT_EQ(wide.cuts.size(), strips);
    ASSERT_EQ(wide.covered, int64_t{strips} * abi::ceil_div(extent.k, kBoxSide));
    ASSERT_EQ(walk<128>(extent, grid, up_to(16)).cuts, wide.cuts);
    with_splits += strips > 0 && wide.cuts.rbegin()->second.size() > 1 ? 1 : 0;
  }
  EXPECT_GT(with_splits, 50);
}

TEST(TileOrder, SplitsFillTheLastWave) {
  for (const Extent& extent : {Extent{256, 4096, 128256}, Extent{4096, 1536, 32000},
                               Extent{2300, 4096, 128256}, Extent{8192, 4096, 128256}}) {
    const double even =
        abi::ceil_div(extent.m, 256) * (extent.n / 256.0) * extent.k / kBoxSide / 66;
    EXPECT_LT(walk<256>(extent, {}, 8).longest, 1.04 * even) << extent.m;
  }
}

}  // namespace
}  // namespace grpojit::test
