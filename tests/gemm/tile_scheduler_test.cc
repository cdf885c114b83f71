// The Hopper GEMMs' tile scheduler and pacer: their own code on the host, with its threads run in
// random interleavings, and then on a crowded GPU.

#include "templates/gemm/sm90/tile_scheduler.h"

#include <deque>
#include <functional>
#include <map>
#include <random>
#include <semaphore>
#include <thread>

#include "tests/support/venue.h"
#include "tools/case/crowding.h"

namespace grpojit::test {
namespace {

// Threads of which one runs at a time. At each `until`, a random one that can go on is picked.
class Interleaving {
 public:
  using Condition = std::function<bool()>;

  explicit Interleaving(unsigned seed) : random_(seed) {}

  void spawn(Condition may_start, std::function<void()> body) {
    Actor& actor = actors_.emplace_back();
    actor.can_go_on = std::move(may_start);
    actor.thread = std::jthread([this, &actor, body = std::move(body)] {
      actor.turn.acquire();
      try {
        if (!deadlocked_) body();
      } catch (const Abandoned&) {  // NOLINT(bugprone-empty-catch): `run` reports the deadlock.
      }
      actor.can_go_on = nullptr;
      yielded_.release();
    });
  }

  void until(Condition condition = [] { return true; }) {
    Actor& self = *running_;
    self.can_go_on = std::move(condition);
    yielded_.release();
    self.turn.acquire();
    if (deadlocked_) throw Abandoned();
  }

  // Whether every thread came to its end.
  bool run() {
    for (;;) {
      std::vector<Actor*> ready;
      bool any_left = false;
      for (Actor& actor : actors_) {
        any_left = any_left || actor.can_go_on;
        if (actor.can_go_on && (deadlocked_ || actor.can_go_on())) ready.push_back(&actor);
      }
      if (!any_left) return !deadlocked_;
      deadlocked_ = deadlocked_ || ready.empty();
      if (ready.empty()) continue;
      running_ = ready[random_() % ready.size()];
      running_->turn.release();
      yielded_.acquire();
    }
  }

 private:
  struct Abandoned {};
  struct Actor {
    Condition can_go_on;  // Null once it has ended.
    std::binary_semaphore turn{0};
    std::jthread thread;
  };

  std::mt19937 random_;
  std::binary_semaphore yielded_{0};
  Actor* running_ = nullptr;
  bool deadlocked_ = false;
  std::deque<Actor> actors_;
};

struct GemmLaunch {
  abi::Extent extent;
  int clusters = 4;
  int cluster = 2;
  int room = 0;
  int pace = 0;
  // Only this many fit at once. The others start as those end, or else once a hold ends, which is
  // when this many tiles have been claimed.
  int resident = 4;
  int hold_ends_at = INT32_MAX;
};

class SimulatedGemm {
 public:
  SimulatedGemm(const GemmLaunch& launch, abi::SchedulerCounters& counters, unsigned seed)
      : launch_(launch),
        order_(launch.extent, launch.clusters * launch.cluster, launch.cluster, launch.room),
        counters_(counters),
        clusters_(launch.clusters),
        threads_(seed) {}

  // Every consumer of some block must get every tile once, and no meeting may wait in vain.
  void run_and_check() {
    for (int index = 0; index < launch_.clusters; ++index) start_cluster(index);
    ASSERT_TRUE(threads_.run()) << "a deadlock";
    std::map<TileKey, int> wanted;
    for (int block = 0; block < launch_.clusters * launch_.cluster; ++block)
      order_.for_each(block, kGroup, [&](abi::Tile tile) { wanted[key_of(tile)] = kConsumers; });
    EXPECT_EQ(consumed_, wanted);
    EXPECT_EQ(std::tuple(counters_.claimed, counters_.started, counters_.finished,
                         counters_.members, counters_.arrivals[0], counters_.arrivals[1]),
              std::tuple(0, 0, 0, 0, 0, 0));
  }

  // The most k steps by which one cluster led another, while all were under way.
  int widest_lead() const { return widest_lead_; }

 private:
  static constexpr int kConsumers = 2;
  static constexpr int kStages = 4;
  static constexpr int kGroup = 2;

  using TileKey = std::tuple<int, int, int>;
  static TileKey key_of(const abi::Tile& tile) { return {tile.row, tile.column, tile.k_begin}; }

  struct Block {
    abi::Tile mailbox{};
    int posts = 0;
    std::vector<TileKey> loaded;  // For each step.
    std::array<size_t, kConsumers> released{};
  };
  struct Cluster {
    std::array<Block, 2> blocks;
    int releases = 0;
    int ended_threads = 0;
  };

  // An mbarrier's phase of some parity is complete while its current phase has the other.
  struct Machine {
    SimulatedGemm& gemm;
    Cluster& cluster;
    int rank;
    std::pair<const int*, int> last_load{};

    abi::SchedulerCounters& counters() const { return gemm.counters_; }
    // A poll that finds nothing new waits for a change, so a wait in vain is a deadlock.
    int load(const int* counter) {
      const bool repeats = last_load.first == counter;
      gemm.threads_.until([=, this] { return !repeats || *counter != last_load.second; });
      last_load = {counter, *counter};
      return *counter;
    }
    int change(int* counter, const std::function<int(int)>& to) {
      gemm.threads_.until();
      last_load = {};
      return std::exchange(*counter, to(*counter));
    }
    void add(int* counter, int amount) {
      change(counter, [=](int old) { return old + amount; });
    }
    int increment(int* counter) {
      return change(counter, [](int old) { return old + 1; });
    }
    void set_bits(int* counter, int bits) {
      change(counter, [=](int old) { return old | bits; });
    }
    int set_if_zero(int* counter, int value) {
      return change(counter, [=](int old) { return old == 0 ? value : old; });
    }
    void fence() const { gemm.threads_.until(); }

    void wait_until_released(int parity) const {
      const int readers = (kConsumers + 1) * gemm.launch_.cluster;
      gemm.threads_.until([=, this] { return cluster.releases / readers % 2 != parity; });
    }
    void post(int to, const abi::Tile& tile) const {
      gemm.threads_.until();
      cluster.blocks[to].mailbox = tile;
      ++cluster.blocks[to].posts;
    }
    abi::Tile read(int parity) const {
      const Block& block = cluster.blocks[rank];
      gemm.threads_.until([&] { return block.posts % 2 != parity; });
      gemm.threads_.until();
      return block.mailbox;
    }
    void release() const {
      gemm.threads_.until();
      ++cluster.releases;
    }
  };

  std::span<Block> blocks_of(Cluster& cluster) const {
    return std::span(cluster.blocks).first(launch_.cluster);
  }

  void start_cluster(int index) {
    const auto may_start = [this, index] {
      const auto ended = std::ranges::count(clusters_, (kConsumers + 1) * launch_.cluster,
                                            &Cluster::ended_threads);
      hold_ended_ = hold_ended_ || counters_.claimed >= launch_.hold_ends_at;
      return hold_ended_ || index < launch_.resident + ended;
    };
    threads_.spawn(may_start, [=, this] {
      Machine machine{*this, clusters_[index], 0};
      kernel::schedule_tiles(machine, order_, launch_.cluster, kGroup);
    });
    for (int rank = 0; rank < launch_.cluster; ++rank) {
      for (int role = 0; role <= kConsumers; ++role) {
        threads_.spawn(may_start, [=, this] {
          Machine machine{*this, clusters_[index], rank};
          role == kConsumers ? produce(machine) : consume(machine, role);
          ++machine.cluster.ended_threads;
        });
      }
    }
  }

  // A stage is refilled once the consumers of both blocks have released it.
  void produce(Machine& machine) {
    std::vector<TileKey>& loaded = machine.cluster.blocks[machine.rank].loaded;
    const auto has_free_stage = [&] {
      return std::ranges::all_of(blocks_of(machine.cluster), [&](const Block& block) {
        return loaded.size() < std::ranges::min(block.released) + kStages;
      });
    };
    kernel::produce_tiles(machine, machine.rank, launch_.clusters, launch_.pace,
                          [&](const abi::Tile& tile, int /*k*/) {
                            threads_.until(has_free_stage);
                            loaded.push_back(key_of(tile));
                            note_lead();
                          });
  }

  // A stage is full once both blocks have loaded their halves of it.
  void consume(Machine& machine, int consumer) {
    Block& own = machine.cluster.blocks[machine.rank];
    size_t& step = own.released[consumer];
    const auto is_full = [&] {
      return std::ranges::all_of(blocks_of(machine.cluster),
                                 [&](const Block& block) { return block.loaded.size() > step; });
    };
    kernel::consume_tiles(machine, [&](const abi::Tile& tile) {
      for (int k = tile.k_begin; k < tile.k_end; k += abi::kBoxSide, ++step) {
        threads_.until(is_full);
        EXPECT_EQ(own.loaded[step], key_of(tile));
      }
      ++consumed_[key_of(tile)];
    });
  }

  void note_lead() {
    if (counters_.claimed == 0 || counters_.claimed > order_.count()) return;
    std::vector<int> steps;
    for (const Cluster& cluster : std::span(clusters_).first(launch_.resident))
      steps.push_back(static_cast<int>(cluster.blocks[0].loaded.size()));
    widest_lead_ = std::max(widest_lead_, std::ranges::max(steps) - std::ranges::min(steps));
  }

  GemmLaunch launch_;
  abi::TileOrder<abi::kSplitTileRows, abi::kSplitTileColumns> order_;
  abi::SchedulerCounters& counters_;
  std::vector<Cluster> clusters_;
  std::map<TileKey, int> consumed_;
  bool hold_ended_ = false;
  int widest_lead_ = 0;
  Interleaving threads_;
};

TEST(TileScheduler, EveryTileIsTakenOnceHoweverTheClustersStart) {
  std::mt19937 random(3);
  const auto up_to = [&](int most) { return static_cast<int>(random() % (most + 1)); };
  // One launch leaves them for the next.
  abi::SchedulerCounters counters{};
  for (int i = 0; i < 60; ++i) {
    GemmLaunch launch{.extent = {up_to(700), 1 + up_to(900), 32 * up_to(16)},
                      .clusters = 1 + up_to(3),
                      .cluster = 1 + up_to(1),
                      .pace = up_to(2)};
    if (i % 10 == 0) launch.extent.k = 0;
    // Long enough for split-K.
    if (i % 10 == 1) launch = {.extent = {200, 300, 3200}, .clusters = 4, .room = 16, .pace = 2};
    launch.resident = 1 + up_to(launch.clusters - 1);
    if (i % 2 == 0) launch.hold_ends_at = up_to(8);
    SCOPED_TRACE(i);
    SimulatedGemm(launch, counters, random()).run_and_check();
    if (HasFailure()) return;
  }
}

TEST(TileScheduler, TheClustersThatStartKeepPaceWithoutThoseThatCannot) {
  const auto lead_at = [](int pace) {
    abi::SchedulerCounters counters{};
    SimulatedGemm gemm({.extent = {128, 2048, 8192}, .cluster = 1, .pace = pace, .resident = 3},
                       counters, 1);
    gemm.run_and_check();
    return gemm.widest_lead();
  };
  constexpr int kPace = 2;
  // The first wait comes at the second meeting, after three paces.
  EXPECT_LE(lead_at(kPace), 3 * kPace);
  EXPECT_GT(lead_at(0), 3 * kPace);
}

using Crowded = VenueTest;

TEST_P(Crowded, HeldMultiprocessorsChangeNoBit) {
  // More tiles than clusters, and a hidden gradient that is split-K.
  const Case source = random_case(
      {.sequences = 5, .positions = 130, .hidden = 8, .vocab = 30011, .dtype = DType::kBFloat16},
      2);
  Stage stage(device());
  StagedCase staged(source, stage);
  const LinearGrpoLossArgs args = staged.linear_grpo_loss();
  const Launch launch{nullptr, stage.scratch("workspace", size_t{256} << 20)};
  const auto run = [&] { return shared_engine().run(args, options(), launch, device()); };
  ASSERT_OK(run());
  const Arrays alone = must(collect_results(stage));
  expect_close(alone, reference::loss(source), DType::kBFloat16);
  for (const int held : {1, 16, 100}) {
    SCOPED_TRACE(held);
    // This fills the outputs with NaN again, at the same addresses.
    StagedCase(source, stage).linear_grpo_loss();
    ASSERT_OK(device().enter(nullptr, [&] {
      return tools::while_crowded(shared_engine().kernel_cache(), device(), held, run);
    }));
    expect_same_bits(must(collect_results(stage)), alone);
  }
}

GRPOJIT_TEST_ON(Crowded, (std::vector<Venue>{{DeviceKind::kCuda, Route::kFused},
                                             {DeviceKind::kCuda, Route::kLean}}));

}  // namespace
}  // namespace grpojit::test
