// The tuner's checks, with planted candidates on the CPU and the real ones on a GPU.

#include <thread>

#include "cache/files.h"
#include "lib/head/call.h"
#include "lib/head/kernels.h"
#include "lib/tune/record.h"
#include "lib/tune/trial.h"
#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

using op::Family;

// Candidates for the one-pass kernel are plain functions around the real one.
class PlantedCandidates : public ::testing::Test {
 protected:
  using HostKernel = void(const abi::RowArgs*, abi::i64);
  static constexpr int kTokens = 4;
  static constexpr int kColumns = 64;
  static inline HostKernel* real = nullptr;

  // The first is the default.
  static tune::Contest contest_of(const std::vector<HostKernel*>& planted) {
    jit::Device& device = *must(open_device(Device::cpu()));
    head::Call call;
    call.problem = {.kind = &head::kLogprobsBackwardKind, .vocab = kColumns, .grad_input = true};
    call.shape = {kTokens, 1, kTokens};
    call.transform = {1, 1, 1};
    const op::Plan plan = must(call.plan(device.info(), {}));
    op::KernelSet defaults;
    for (const Family family : plan.families)
      defaults[family] =
          must(load_family(family, call.problem, {}, shared_engine().kernel_cache(), device));
    real = reinterpret_cast<HostKernel*>(defaults[head::family::kRowOnePass].kernels.front());
    std::vector<tune::Contest> contests{{head::family::kRowOnePass}};
    for (HostKernel* kernel : planted)
      contests[0].candidates.push_back({{{reinterpret_cast<void*>(kernel)}}});
    defaults[head::family::kRowOnePass] = contests[0].candidates.front().loaded;
    std::optional<tune::Race> race;
    EXPECT_OK(tune::Trial::open({call, plan, {}, Autotune::kOn, device, {}}, op::Scale::kFull,
                                defaults, shared_engine().kernel_cache(), [&](tune::Trial& trial) {
                                  constexpr auto kNever = tune::Clock::time_point::max();
                                  GRPOJIT_RETURN_IF_ERROR(trial.check(contests, kNever));
                                  return trial.run(race.emplace(contests), kNever);
                                }));
    return race.value().contests().front();
  }

  static void slow(const abi::RowArgs* args, abi::i64 row) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    real(args, row);
  }
  static void right(const abi::RowArgs* args, abi::i64 row) { real(args, row); }
  static void skips_a_row(const abi::RowArgs* args, abi::i64 row) {
    if (row != 2) real(args, row);
  }
  static void overruns(const abi::RowArgs* args, abi::i64 row) {
    real(args, row);
    if (row == 0) *args->gradient.row(kTokens) = 0;
  }
  static void flips_a_bit(const abi::RowArgs* args, abi::i64 row) {
    real(args, row);
    if (row == 1) *args->gradient.row(1) ^= 1;
  }
};

TEST_F(PlantedCandidates, OnlyOneWithTheDefaultsBitsCanWin) {
  const tune::Contest contest = contest_of({slow, skips_a_row, overruns, flips_a_bit, right});
  std::vector<bool> wrong;
  wrong.reserve(contest.candidates.size());
  for (const tune::Candidate& candidate : contest.candidates) wrong.push_back(candidate.wrong);
  EXPECT_THAT(wrong, ::testing::ElementsAre(false, true, true, true, false));
  EXPECT_EQ(&contest.winner(), &contest.candidates.back());
}

TEST(TuningRecord, VersionOneStaysReadableUnderItsKey) {
  const cache::Entry entry = must(
      cache::decode_entry(must(cache::read_file(test_data("golden/tuning-v1.grpojit"), 4096))));
  const head::Problem problem{
      .kind = &head::kLogprobsKind, .vocab = 4096, .dtype = DType::kBFloat16};
  EXPECT_EQ(entry.key, tune::record_key(tune::subject_of(
                           head::family::kRowStatistics, {.problem = problem, .tokens_at_once = 10},
                           {.model = "Fake H100", .multiprocessors = 132})));
  EXPECT_EQ(must(tune::decode_record(entry.payload)).text(), "threads=128,blocks=8");
}

class Autotuned : public VenueTest {
 protected:
  Engine& new_engine() {
    return engine_.emplace(RuntimeOptions{.cache_dir = runtime_options().cache_dir,
                                          .log =
                                              [](LogLevel level, std::string_view message) {
                                                EXPECT_EQ(level, LogLevel::kInfo) << message;
                                              },
                                          .autotune = Autotune::kOn,
                                          .autotune_seconds = 60},
                           TunerHooks{.ignore_stored_records = true});
  }

  std::optional<Engine> engine_;
};

TEST_P(Autotuned, GivesTheBitsOfTheBestGuessAndRejectsNoConfig) {
  Case source = random_case(tiled(), 1);
  reference::add_per_token(source, "grad_logprobs", -1, 1, 1);
  expect_same_bits(run_loss(source, options(), nullptr, new_engine()), run_loss(source));
  EXPECT_EQ(engine_->counters().tunings, 1);
  expect_same_bits(run_logprobs(source, options(), nullptr, new_engine()), run_logprobs(source));
  EXPECT_GE(engine_->counters().tunings, 1);
}

TEST_P(Autotuned, TheFirstCallInPlaceOrAccumulatingEqualsTheSecond) {
  const Case source = random_case(tiled(), 2);
  Engine& engine = new_engine();
  const auto call = [&] {
    Stage stage(device());
    StagedCase staged(source, stage);
    if (is_linear()) {
      LinearGrpoLossArgs args = staged.linear_grpo_loss();
      args.gradients = {.grad_hidden = args.gradients.grad_hidden,
                        .grad_weight = stage.input(
                            "sums", Array(DType::kFloat32, source.inputs.at("weight").shape)),
                        .accumulate = true};
      stage.fetch_as("sums", "grad_weight");
      EXPECT_OK(engine.run(args, options(), {}, device()));
    } else {
      GrpoLossArgs args = staged.grpo_loss();
      args.grad_logits = staged.input("logits");
      stage.fetch_as("logits", "grad_logits");
      EXPECT_OK(engine.run(args, options(), {}, device()));
    }
    return must(collect_results(stage));
  };
  const Arrays first = call();
  EXPECT_EQ(engine.counters().tunings, 1);
  expect_close(first, reference::loss(source), source.rows().dtype);
  expect_same_bits(call(), first);
}

GRPOJIT_TEST_ON(Autotuned, gpu_venues());

}  // namespace
}  // namespace grpojit::test
