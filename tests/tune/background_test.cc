// The rule of a race, and the results of one in the background on a GPU. What the tuner asks of the
// driver is tested in tests/cuda.

#include "lib/tune/race.h"
#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

// Gives the finished search of candidates that take `seconds`, times `work(call)`.
tune::Race search_among(const std::vector<double>& seconds,
                        const std::function<double(int)>& work) {
  constexpr op::Family kFamily;
  tune::Contest contest{kFamily};
  for (int i = 0; i < std::ssize(seconds); ++i)
    contest.candidates.push_back({.loaded = {.threads = i}, .wrong = seconds[i] == 0});
  tune::Race search({contest});
  for (int call = 0; !search.finished(); ++call) {
    const op::KernelSet kernels = search.with_entrants({});
    tune::FamilySeconds timing{};
    timing[kFamily] = seconds[kernels.at(kFamily).threads] * work(call);
    EXPECT_GT(timing[kFamily], 0) << "a wrong candidate ran";
    search.report(timing);
  }
  return search;
}

int winner_of(const tune::Race& search) {
  return search.contests().front().winner().loaded.threads;
}

TEST(Race, SteadyCallsShowASmallGainAndAWrongCandidateNeverRuns) {
  const auto steady = [](int call) { return 1 + 0.001 * (call % 5); };
  const tune::Race search = search_among({1, 1.2, 0, 0.97}, steady);
  EXPECT_EQ(winner_of(search), 3);
  EXPECT_TRUE(search.contests().front().conclusive);
  EXPECT_EQ(winner_of(search_among({1, 0.99}, steady)), 0);
}

TEST(Race, UnevenCallsShowALargeGainAndMakeUpNone) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    const auto masked = [&](int) { return std::uniform_real_distribution(0.4, 1.0)(random); };
    const tune::Race level = search_among({1, 1.02, 1.05, 1.03}, masked);
    EXPECT_EQ(winner_of(level), 0);
    EXPECT_FALSE(level.contests().front().conclusive);
    EXPECT_EQ(winner_of(search_among({1, 1.02, 0.6, 1.03}, masked)), 2);
  }
  // Every fourth micro-batch is short.
  EXPECT_EQ(winner_of(search_among({1, 1, 1, 1}, [](int call) { return call % 4 == 3 ? 0.5 : 1; })),
            0);
}

using BackgroundTuned = VenueTest;

TEST_P(BackgroundTuned, EveryCallGivesTheBitsOfTheBestGuess) {
  const TemporaryDirectory records;
  const std::string shared = *runtime_options().cache_dir;
  Engine engine(
      {.cache_dir = records.path(),
       .log = [](LogLevel level,
                 std::string_view message) { EXPECT_EQ(level, LogLevel::kInfo) << message; },
       .read_only_cache_dirs = std::vector<std::string>(shared.empty() ? 0 : 1, shared),
       .autotune = Autotune::kBackground},
      {.ignore_stored_records = true});
  const Case source = random_case(tiled(), 1);
  const Arrays expected = run_loss(source);
  Stage stage(device());
  StagedCase staged(source, stage);
  const LinearGrpoLossArgs linear = is_linear() ? staged.linear_grpo_loss() : LinearGrpoLossArgs{};
  const GrpoLossArgs direct = is_linear() ? GrpoLossArgs{} : staged.grpo_loss();
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(2);
  for (bool tuned = false; !tuned && !HasFailure();) {
    ASSERT_LT(std::chrono::steady_clock::now(), deadline);
    tuned = engine.counters().tunings > 0;
    ASSERT_OK(engine.run(is_linear() ? ArgsRef(linear) : ArgsRef(direct), options(), {}, device()));
    expect_same_bits(must(collect_results(stage)), expected);
  }
}

GRPOJIT_TEST_ON(BackgroundTuned, gpu_venues());

}  // namespace
}  // namespace grpojit::test
