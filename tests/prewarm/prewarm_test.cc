// Prewarming through the API, and what calls may do while something compiles.

#include <sys/wait.h>
#include <unistd.h>

#include <future>
#include <latch>

#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

using Prewarmed = VenueTest;

// The prewarm takes what $GRPOJIT_CACHE_PATH has, so this can also try a bundle from elsewhere.
TEST_P(Prewarmed, EveryOperationRunsWithNoCompileAtAnyTokenCount) {
  constexpr int kVocab = 1000;
  constexpr int kHidden = 64;
  const TemporaryDirectory directory;
  Engine filler({.cache_dir = directory.path()});
  const Manifest manifest{{{kVocab, kHidden}}, {device().info().target.name}};
  ASSERT_OK(from_public(must(filler.prewarm(manifest, {})).wait()));

  Engine engine({.cache_dir = directory.path(),
                 .read_only_cache_dirs = std::vector<std::string>{},
                 .no_compile = true,
                 .autotune = Autotune::kOn});
  std::vector<Venue> venues = all_venues();
  std::erase_if(venues, [](const Venue& venue) {
    return venue.device != GetParam().device ||
           (head::uses_wgmma(venue.route) && !device().info().target.has_wgmma);
  });
  for (const Venue& venue : venues) {
    for (const int64_t positions : {7, 50, 400}) {
      SCOPED_TRACE(concat(name_of(venue.route), " ", positions));
      Case source = random_case({.positions = positions,
                                 .hidden = venue.route == Route::kDirect ? 0 : kHidden,
                                 .vocab = kVocab,
                                 .dtype = DType::kBFloat16},
                                1);
      if (positions == 7) source.inputs.erase("ref_logprobs");
      if (positions == 50) source.objective.top_entropy_quantile = 0.5;
      const tools::LayoutFor layout = [&](const std::string& name) {
        return tools::Layout{positions == 400 || name == "weight" ? 0 : 3};
      };
      const PlanOptions plan{.route = venue.route};
      expect_close(run_loss(source, plan, layout, engine), reference::loss(source),
                   DType::kBFloat16);
      expect_close(run_logprobs(source, plan, layout, engine), reference::logprobs(source),
                   DType::kBFloat16);
      reference::add_per_token(source, "grad_logprobs", -1, 1, 1);
      expect_close(run_logprobs(source, plan, layout, engine), reference::logprobs(source),
                   DType::kBFloat16);
    }
  }
  EXPECT_EQ(engine.counters().compiles, 0);
}

GRPOJIT_TEST_ON(Prewarmed, logits_venues());

Status plan_advantages(Runtime& runtime) {
  const Tensor four(nullptr, DType::kFloat32, {4});
  return runtime.plan(GroupAdvantagesArgs{.rewards = four, .group_size = 2, .advantages = four}, {})
      .status();
}

Status plan_logprobs(Runtime& runtime) {
  return runtime
      .plan(LogprobsArgs{Tensor(nullptr, DType::kBFloat16, {4, 100}),
                         {Tensor(nullptr, DType::kInt32, {4})}},
            {})
      .status();
}

TEST(Prewarm, RunsInTheBackgroundAndCanBeCancelled) {
  Runtime runtime({.cache_dir = ""});
  std::latch reached(1);
  std::latch released(1);
  const auto hold = [&](const PrewarmProgress& /*progress*/, std::string_view /*module*/) {
    reached.count_down();
    released.wait();
  };
  const Prewarm prewarm = must(from_public(runtime.prewarm({{{100}}, {"host"}}, {1, hold})));
  reached.wait();
  EXPECT_FALSE(prewarm.done());
  EXPECT_TRUE(plan_logprobs(runtime).ok());
  prewarm.cancel();
  released.count_down();
  EXPECT_THAT(prewarm.wait().message(), HasSubstr("cancelled"));
  EXPECT_EQ(prewarm.progress().compiled, 1);
}

TEST(Prewarm, WithNoDirectoryItFillsMemory) {
  Runtime runtime({.cache_dir = "", .no_compile = true});
  EXPECT_EQ(plan_logprobs(runtime).code(), StatusCode::kUnavailable);
  EXPECT_TRUE(runtime.prewarm({{{100}}, {"host"}})->wait().ok());
  EXPECT_TRUE(plan_logprobs(runtime).ok());
}

TEST(Prewarm, MayOutliveItsRuntime) {
  const Result<Prewarm> prewarm = Runtime({.cache_dir = ""}).prewarm({{{100, 8}}, {"host"}});
  EXPECT_TRUE(prewarm->done());
}

TEST(Prewarm, AWrongProblemIsRefusedAndABrokenSurrogateIsCounted) {
  Runtime runtime({.cache_dir = ""});
  EXPECT_THAT(runtime.prewarm({{{}}}).status().message(), HasSubstr("vocab"));
  EXPECT_THAT(runtime.prewarm({{{.vocab = 9, .dtype = DType::kInt8}}}).status().message(),
              HasSubstr("dtype"));
  EXPECT_THAT(runtime.prewarm({.archs = {"sm_52"}}).status().message(), HasSubstr("sm_52"));
  const Result<Prewarm> prewarm = runtime.prewarm(
      {{{.vocab = 9, .objective = {.surrogate = UserSurrogate{"return nonsense;"}}}}, {"host"}});
  EXPECT_THAT(prewarm->wait().message(), HasSubstr("nonsense"));
  EXPECT_GT(prewarm->progress().failed, 0);
  EXPECT_GT(prewarm->progress().compiled, 0);
}

// A runtime in which the first compile of logprobs does not end until it is let go.
class StuckCompile : public ::testing::Test {
 protected:
  StuckCompile() {
    EXPECT_TRUE(plan_advantages(runtime_).ok());
    armed_ = true;
    for (auto& result : cold_)
      result = std::async(std::launch::async, [this] { return plan_logprobs(runtime_); });
    reached_.wait();
  }

  void let_go() {
    released_.count_down();
    for (auto& result : cold_) EXPECT_TRUE(result.get().ok());
  }

  std::atomic<bool> armed_ = false;
  std::latch reached_{1};
  std::latch released_{1};
  Runtime runtime_{
      {.cache_dir = "", .log = [this](LogLevel /*level*/, std::string_view /*message*/) {
         if (!armed_.exchange(false)) return;
         reached_.count_down();
         released_.wait();
       }}};
  std::array<std::future<Status>, 32> cold_;
};

TEST_F(StuckCompile, HoldsUpNoWarmCallAndHappensOnce) {
  EXPECT_TRUE(plan_advantages(runtime_).ok());
  EXPECT_TRUE(std::async(std::launch::async, [&] { return plan_advantages(runtime_); }).get().ok());
  let_go();
  // The advantages, then the batch and the row kernels.
  EXPECT_EQ(runtime_.counters().compiles, 3);
}

TEST(OnceMap, AChildForkedWhileAValueIsMadeMakesItsOwn) {
  jit::OnceMap<int, int> map;
  std::latch reached(1);
  std::latch released(1);
  auto maker = std::async(std::launch::async, [&] {
    return **map.get(0, [&] {
      reached.count_down();
      released.wait();
      return 1;
    });
  });
  reached.wait();
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    _exit(**map.get(0, [] { return 2; }));
  }
  int status = 0;
  waitpid(child, &status, 0);
  released.count_down();
  EXPECT_EQ(WEXITSTATUS(status), 2);
  EXPECT_EQ(maker.get(), 1);
}

}  // namespace
}  // namespace grpojit::test
