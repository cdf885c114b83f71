// What can be checked of the Blackwell main loop with no Blackwell card.

#include <deque>
#include <numeric>
#include <random>
#include <set>
#include <thread>

#include "templates/device/tile_layout.h"
#include "templates/gemm/sm100/protocol.h"
#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

using abi::FragmentLayout;

// The values in these tests are those that CUTLASS 4.3.5 gives on the host: from make_instr_desc,
// from make_umma_desc of a K-major tile with the 128-byte swizzle, and from the layout of
// SM100_TMEM_LOAD_16dp256b8x.
TEST(Blackwell, DescriptorsMatchAnIndependentEncoder) {
  EXPECT_EQ(abi::tcgen05::instruction_descriptor(128, 256), 0x8400490);
  EXPECT_EQ(abi::tcgen05::instruction_descriptor(64, 128), 0x4200490);
  EXPECT_EQ(abi::tcgen05::operand_descriptor(0x8400, 0), 0x4000404000010840);
  // There, column 16 of a tile is 32 bytes on, and row 64 is 8192.
  EXPECT_EQ(abi::tcgen05::operand_descriptor(0x8400, 3), 0x4000404000010840 + 3 * 32 / 16);
  EXPECT_EQ(abi::kBoxBytes, 8192);
  // The address of a pair's second block has its rank in the upper bits.
  EXPECT_EQ(abi::tcgen05::operand_descriptor(0x1008400, 0), 0x4000404000010840);
}

// Of a warp's 16 rows and a box's 64 columns.
std::pair<int, int> cell_of(int lane, int target_register) {
  for (int r = 0; r < FragmentLayout::kRows; ++r) {
    for (int i = 0; i < abi::kBoxSide / FragmentLayout::kLanesPerRow; ++i) {
      if (FragmentLayout::register_of(r, i) != target_register) continue;
      return {FragmentLayout::row_offset(lane, r),
              FragmentLayout::lane_offset(lane) + FragmentLayout::column_offset(i)};
    }
  }
  return {-1, -1};
}

TEST(Blackwell, ALoadFromTensorMemoryLeavesTheEpiloguesLayout) {
  const std::array<int, 4> known[] = {{0, 0, 0, 0},     {0, 1, 0, 1},    {0, 2, 8, 0},
                                      {0, 4, 0, 8},     {1, 0, 0, 2},    {5, 3, 9, 3},
                                      {18, 14, 12, 28}, {31, 31, 15, 63}};
  for (const auto& [lane, in_register, row, column] : known)
    EXPECT_EQ(cell_of(lane, in_register), std::pair(row, column));
}

TEST(Blackwell, TheWarpsReadEachCellOnceAndOnlyTheLanesThatTheyMay) {
  std::set<std::pair<int, int>> cells;
  for (int warp = 0; warp < 8; ++warp) {
    const abi::u32 address = abi::tcgen05::tensor_address(0, abi::tcgen05::first_row_of(warp), 256);
    EXPECT_EQ(address & 0xffff, 256);
    for (int thread = 0; thread < 32 * 32; ++thread) {
      const auto [row, column] = cell_of(thread / 32, thread % 32);
      const int lane = static_cast<int>(address >> 16) + row;
      EXPECT_EQ(lane / 32, warp % 4);
      cells.emplace(lane, column);
    }
  }
  EXPECT_EQ(cells.size(), 128 * 64);
}

constexpr int kStages = 4;
constexpr int kReaders = 8;
using Roles = kernel::Protocol<kStages, kReaders>;

// A cluster whose copies land in any order, and whose products finish late. Operands and results
// are tagged with their tile and step, so that an early overwrite or read shows.
class SimulatedCluster {
  struct Block;

 public:
  SimulatedCluster(int blocks, unsigned seed) : blocks_(blocks), random_(seed) {
    for (Block& block : blocks_) {
      for (int i = 0; i < Roles::kBarriers; ++i)
        block.barriers[i].pending = block.barriers[i].count = Roles::arrivals_at(i, blocks);
    }
  }

  // One role's view.
  struct Machine {
    SimulatedCluster& cluster;
    int rank;
    int steps;
    int tile = 0;
    int step = 0;

    void wait(int barrier, int parity) const { cluster.wait(rank, barrier, parity); }

    void load(int stage, int of_step) const {
      const std::lock_guard lock(cluster.mutex_);
      const int tag = tile * steps + of_step;
      Barrier& full = own().barriers[Roles::stage_full(stage)];
      full.bytes += static_cast<int>(cluster.blocks_.size());
      full.arrive();
      for (Block& block : cluster.blocks_) {
        cluster.copies_.emplace_back([&block, stage, tag, part = rank] {
          block.stages[stage][part] = tag;
          block.barriers[Roles::stage_full(stage)].land();
        });
      }
    }

    void multiply(int stage, int accumulator, bool adds) {
      later([&block = own(), parts = cluster.blocks_.size(), stage, accumulator, adds,
             tag = tile * steps + step++] {
        for (size_t part = 0; part < parts; ++part) EXPECT_EQ(block.stages[stage][part], tag);
        if (!adds) block.accumulators[accumulator].clear();
        block.accumulators[accumulator].push_back(tag);
      });
    }

    void release_stage(int barrier) const {
      later([&of = cluster, barrier] {
        for (Block& block : of.blocks_)
          of.copies_.emplace_back([&block, barrier] { block.barriers[barrier].arrive(); });
      });
    }

    void publish(int barrier) const {
      later([&block = own(), barrier] { block.barriers[barrier].arrive(); });
    }

    void read(int accumulator) const {
      const std::lock_guard lock(cluster.mutex_);
      std::vector<int> expected(steps);
      std::iota(expected.begin(), expected.end(), tile * steps);
      EXPECT_EQ(own().accumulators[accumulator], expected);
    }

    void arrive(int barrier) const {
      const std::lock_guard lock(cluster.mutex_);
      own().barriers[barrier].arrive();
    }

    void later(std::function<void()> work) const {
      const std::lock_guard lock(cluster.mutex_);
      own().products.push_back(std::move(work));
    }

    Block& own() const { return cluster.blocks_[rank]; }
  };

  bool is_quiet() const {
    return copies_.empty() &&
           std::ranges::all_of(blocks_, [](const Block& block) { return block.products.empty(); });
  }

 private:
  struct Barrier {
    void arrive() {
      EXPECT_GT(pending--, 0);
      settle();
    }
    void land() {
      --bytes;
      settle();
    }
    void settle() {
      if (pending != 0 || bytes != 0) return;
      pending = count;
      ++phase;
    }

    int count = 0;
    int pending = 0;
    int bytes = 0;
    int phase = 0;
  };

  struct Block {
    std::array<Barrier, Roles::kBarriers> barriers;
    std::array<std::array<int, 2>, kStages> stages{};
    std::array<std::vector<int>, Roles::kAccumulators> accumulators;
    std::deque<std::function<void()>> products;  // They finish in order.
  };

  void wait(int rank, int barrier, int parity) {
    for (std::unique_lock lock(mutex_); blocks_[rank].barriers[barrier].phase % 2 == parity;) {
      ASSERT_LT(std::chrono::steady_clock::now(), deadline_)
          << "barrier " << barrier << " never completes";
      auto& products = blocks_[random_() % blocks_.size()].products;
      if (random_() % 2 == 0 && !copies_.empty()) {
        std::swap(copies_[random_() % copies_.size()], copies_.back());
        copies_.back()();
        copies_.pop_back();
      } else if (!products.empty()) {
        products.front()();
        products.pop_front();
      }
      lock.unlock();
      std::this_thread::yield();
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::vector<Block> blocks_;
  std::vector<std::function<void()>> copies_;
  std::mt19937 random_;
  std::chrono::steady_clock::time_point deadline_ =
      std::chrono::steady_clock::now() + std::chrono::seconds(60);
};

void run_role(SimulatedCluster::Machine machine, int role, int tiles) {
  Roles protocol;
  for (; machine.tile < tiles; ++machine.tile, machine.step = 0) {
    if (role == 0) protocol.load_tile(machine, machine.steps);
    if (role == 1) protocol.multiply_tile(machine, machine.steps);
    if (role > 1) protocol.read_tile(machine);
  }
  if (role == 0) protocol.finish_loading(machine);
}

TEST(Blackwell, TheBarrierProtocolNeverRacesOrHangsAndEndsQuiet) {
  for (const int blocks : {1, 2}) {
    for (const int steps : {1, 3, 4, 9}) {
      for (const int tiles : {0, 1, 2, 7}) {
        SCOPED_TRACE(concat(blocks, " blocks, ", tiles, " tiles of ", steps));
        SimulatedCluster cluster(blocks, steps + tiles);
        std::vector<std::jthread> threads(static_cast<size_t>(blocks) * (2 + kReaders));
        for (int i = 0; i < std::ssize(threads); ++i)
          threads[i] = std::jthread(run_role, SimulatedCluster::Machine{cluster, i % blocks, steps},
                                    i / blocks, tiles);
        threads.clear();
        EXPECT_TRUE(cluster.is_quiet());
      }
    }
  }
}

}  // namespace
}  // namespace grpojit::test
