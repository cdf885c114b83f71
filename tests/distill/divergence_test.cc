#include <absl/cleanup/cleanup.h>

#include <cmath>
#include <future>
#include <random>

#include "lib/distill/steps.h"
#include "tests/support/thread_ranks.h"
#include "tools/reference/distillation.h"

namespace grpojit::test {
namespace {

using reference::DistillationShape;
using tools::DistillationCase;
using tools::StagedDistillation;

constexpr DivergenceKind kDivergenceKinds[] = {DivergenceKind::kForwardKl,
                                               DivergenceKind::kReverseKl, DivergenceKind::kJsd};

class Divergence : public VenueTest {
 protected:
  static DistillationCase make(DistillationShape shape, const Distillation& settings = {}) {
    if (!is_linear()) shape.hidden = 0;
    DistillationCase source = reference::random_distillation(shape, 1);
    source.distillation = settings;
    return source;
  }
  static Stage guarded(const tools::Layout& layout = {.guard = 64}) {
    return Stage(device(), [=](const std::string& /*name*/) { return layout; });
  }
  static Arrays per_token(const DistillationCase& source, const PlanOptions& plan = options(),
                          Stage stage = guarded()) {
    return must(run_divergence(shared_engine(), source, plan, stage));
  }
  static Arrays as_loss(const DistillationCase& source, const PlanOptions& plan = options()) {
    Stage stage = guarded();
    return must(run_divergence_loss(shared_engine(), source, plan, stage));
  }
  static DType dtype_of(const DistillationCase& source) {
    return source.inputs.at(is_linear() ? "hidden" : "logits").dtype;
  }
  // Each form that the case has.
  static void check(DistillationCase source) {
    expect_close(per_token(source), reference::divergence(source), dtype_of(source));
    if (!is_linear()) return;
    source.inputs.erase("grad_logprobs");
    expect_close(as_loss(source), reference::divergence(source), dtype_of(source));
  }
  // Adds to some ids' logits in every row.
  static void shift(DistillationCase& source, const std::string& side, int64_t first, int64_t step,
                    double by) {
    Array& array = source.inputs.at(side + (is_linear() ? "bias" : "logits"));
    const int64_t vocab = array.shape.back();
    for (int64_t i = 0; i < array.size(); ++i) {
      if (i % vocab % step == first) array.set(i, array.get(i) + by);
    }
  }
};

TEST_P(Divergence, MatchesFloat64InEachKindAndDtypeWithEachSetting) {
  for (const DivergenceKind kind : kDivergenceKinds) {
    for (const DType dtype : dtypes()) {
      SCOPED_TRACE(concat(name_of(kind), " ", name_of(dtype)));
      check(make({.dtype = dtype}, {kind}));
      DistillationCase source = make(
          {.hidden = 21, .teacher_hidden = 35, .dtype = dtype, .bias = true, .token_ids = true},
          {kind, kind == DivergenceKind::kJsd ? 0.8 : 0.5, 1.2, 9});
      source.transform = {.temperature = 0.7, .logit_scale = 0.9, .logit_softcap = 6};
      check(source);
    }
  }
}

// On a GPU these take clusters of 1, 2, 4 and 8 blocks, and then pass their shared memory.
TEST_P(Divergence, TakesAnyVocabulary) {
  const auto vocabs =
      on_gpu() ? std::vector{1, 7, 24576, 30011, 50257, 151936, 262147} : std::vector{1, 7, 30011};
  for (size_t i = 0; i < vocabs.size(); ++i) {
    SCOPED_TRACE(vocabs[i]);
    check(make({.sequences = vocabs[i] == 151936 ? 4 : 1,
                .hidden = 8,
                .teacher_hidden = 8,
                .vocab = vocabs[i],
                .dtype = DType::kBFloat16,
                .token_ids = true},
               {kDivergenceKinds[i % 3]}));
  }
}

TEST_P(Divergence, ALongBatchGivesEachClusterSeveralRows) {
  check(make({.sequences = 2,
              .positions = device().info().multiprocessors,
              .hidden = 8,
              .teacher_hidden = 8,
              .vocab = 30011},
             {DivergenceKind::kJsd}));
}

TEST_P(Divergence, KeepsItsAccuracyNearTheTeacherAndIsZeroAtIt) {
  for (const DivergenceKind kind : kDivergenceKinds) {
    SCOPED_TRACE(name_of(kind));
    DistillationShape shape{.positions = 20,
                            .hidden = 64,
                            .teacher_hidden = 64,
                            .vocab = 1000,
                            .dtype = DType::kBFloat16,
                            .noise = 0.05};
    DistillationCase source = make(shape, {kind});
    Array& upstream = source.inputs.at("grad_divergence");
    for (int64_t i = 0; i < upstream.size(); ++i) upstream.set(i, 1.0 / 48);
    const Arrays expected = reference::divergence(source);
    EXPECT_LT(expected.at("divergence").get(0), 2e-3);
    for (const auto& comparison : tools::compare(per_token(source), expected, shape.dtype))
      EXPECT_LT(comparison.error, comparison.name == "divergence" ? 1e-6 : 3e-3) << comparison.name;

    shape.noise = 0;
    for (const auto& [name, array] : per_token(make(shape, {kind}))) {
      for (int64_t i = 0; name != "entropy" && i < array.size(); ++i)
        ASSERT_EQ(array.get(i), 0) << name;
    }
  }
}

TEST_P(Divergence, ImpossibleIdsAddNothingAndFarSidesStayFinite) {
  constexpr double kBanned = -std::numeric_limits<double>::infinity();
  for (const DivergenceKind kind : kDivergenceKinds) {
    SCOPED_TRACE(name_of(kind));
    DistillationCase source = make({.bias = true}, {kind});
    for (const char* side : {"", "teacher_"}) shift(source, side, 0, 3, kBanned);
    if (kind != DivergenceKind::kReverseKl) shift(source, "teacher_", 1, 6, kBanned);
    if (kind != DivergenceKind::kForwardKl) shift(source, "", 2, 6, kBanned);
    check(source);
    source.transform.logit_softcap = source.distillation.teacher_logit_softcap = 20;
    check(source);

    source = make({.bias = true}, {kind});
    shift(source, "", 0, 3, -100);
    shift(source, "teacher_", 1, 3, -100);
    check(source);
  }
}

TEST_P(Divergence, AMixtureNearOneSideKeepsItsGradient) {
  for (const double beta : {1e-5, 1 - 1e-5}) check(make({}, {DivergenceKind::kJsd, beta}));
}

TEST_P(Divergence, ReadsNothingThatIsMaskedOrPadding) {
  DistillationCase source = make({.bias = true, .token_ids = true}, {DivergenceKind::kJsd});
  Array& temperature = source.inputs["temperature"] = source.inputs.at("grad_divergence");
  for (int64_t i = 0; i < temperature.size(); ++i)
    temperature.set(i, 0.5 + 0.25 * static_cast<double>(i % 4));
  const Arrays plain = per_token(source);
  expect_close(plain, reference::divergence(source), DType::kFloat32);

  const Arrays wider = cut(source.inputs, 0, 320, NAN);
  source.inputs = cut(source.inputs, 0, 304, NAN);
  const Array mask = source.inputs.at("mask");
  for (auto& [name, array] : source.inputs) {
    if (name.starts_with("teacher_")) array = wider.at(name);
    if (name == "mask" || name.ends_with("weight") || name.ends_with("bias")) continue;
    for (int64_t i = 0; i < array.size(); ++i) {
      if (mask.get(i * mask.size() / array.size()) == 0)
        array.set(i, name == "token_ids" ? -100 : NAN);
    }
  }
  Stage stage = guarded();
  EXPECT_THAT(message_of(run_divergence(shared_engine(), source, options(), stage).status()),
              HasSubstr("the student has 304 ids and the teacher 320"));
  source.shard.vocab_size = 301;
  expect_close(
      per_token(source, options(), guarded({.guard = 3, .row_padding = 5, .extra_rows = 1})),
      cut(plain, 0, 304, 0), DType::kFloat32);

  source.inputs.at("mask") = Array(DType::kBool, mask.shape);
  check(source);
  check(make({.positions = 0}));
}

TEST_P(Divergence, BadDataShowsInTheResultsAndTheGradients) {
  const std::string rows = is_linear() ? "hidden" : "logits";
  for (const DivergenceKind kind : kDivergenceKinds) {
    DistillationCase source = make({}, {kind});
    source.inputs.at("teacher_" + rows).set(0, NAN);
    const Arrays results = per_token(source);
    EXPECT_TRUE(std::isnan(results.at("divergence").get(0)));
    EXPECT_TRUE(std::isnan(results.at("grad_" + rows).get(0)));
    EXPECT_TRUE(std::isfinite(results.at("divergence").get(1)));
  }
  DistillationCase source = make({.token_ids = true});
  source.inputs.at("token_ids").set(2, 301);
  Stage stage = guarded();
  EXPECT_THAT(message_of(run_divergence(shared_engine(), source, options(), stage).status()),
              HasSubstr("live position 2"));
  EXPECT_TRUE(std::isnan(must(stage.fetch("divergence")).get(2)));
  EXPECT_TRUE(std::isnan(must(stage.fetch("grad_" + rows)).get(0)));
}

// The first rank has the least memory, and the last is all padding.
TEST_P(Divergence, ASplitVocabularyGivesTheWholesResults) {
  constexpr int64_t kOffsets[] = {0, 100, 320, 330};
  for (const DivergenceKind kind : kDivergenceKinds) {
    DistillationCase whole = make({.bias = true, .token_ids = true}, {kind});
    const bool is_loss = is_linear() && kind == DivergenceKind::kReverseKl;
    if (is_loss) whole.inputs.erase("grad_logprobs");
    const Arrays expected = reference::divergence(whole);
    ThreadRanks ranks(3, device());
    const auto run_rank = [&](int rank) {
      const absl::Cleanup leave = [&] { ranks.leave(); };
      const int64_t width = kOffsets[rank + 1] - kOffsets[rank];
      DistillationCase source = whole;
      source.inputs = cut(whole.inputs, kOffsets[rank], width, NAN);
      source.shard = {3, rank, kOffsets[rank], 301, ranks.all_reduce_of(rank)};
      const PlanOptions plan =
          rank == 0 && is_linear() ? options(jit::kProductScratchBytes + 22000) : options();
      expect_close(is_loss ? as_loss(source, plan) : per_token(source, plan),
                   cut(expected, kOffsets[rank], width, 0), DType::kFloat32);
    };
    std::array<std::future<void>, 3> running;
    for (int rank = 0; rank < 3; ++rank)
      running[rank] = std::async(std::launch::async, run_rank, rank);
    for (std::future<void>& each : running) each.get();
  }
}

GRPOJIT_TEST_ON(Divergence, (std::vector<Venue>{{DeviceKind::kCpu, Route::kDirect},
                                                {DeviceKind::kCpu, Route::kPortable},
                                                {DeviceKind::kCuda, Route::kDirect},
                                                {DeviceKind::kCuda, Route::kPortable}}));

class LinearDivergence : public Divergence {};

TEST_P(LinearDivergence, EveryLimitFromTheLeastGivesTheSameResults) {
  DistillationCase source = make({.positions = 40,
                                  .hidden = 128,
                                  .teacher_hidden = 128,
                                  .vocab = 811,
                                  .dtype = DType::kBFloat16,
                                  .bias = true,
                                  .token_ids = true},
                                 {DivergenceKind::kJsd});
  const Arrays expected = reference::divergence(source);
  DistillationCase of_loss = source;
  of_loss.inputs.erase("grad_logprobs");
  const Arrays expected_of_loss = reference::divergence(of_loss);
  Stage stage(device());
  StagedDistillation staged(of_loss, stage);
  SavedState saved;
  staged.forward.saved = staged.backward.saved = &saved;
  const size_t least = least_limit(staged.loss, options(), device());
  EXPECT_FALSE(shared_engine().plan(staged.loss, options(least - 1), device()).ok());
  std::string plans;
  for (const size_t extra : {0, 30000, 150000, 300000, 500000, 900000, 3000000}) {
    SCOPED_TRACE(extra);
    const PlanOptions plan = options(least + extra);
    for (const ArgsRef args : {ArgsRef(staged.loss), ArgsRef(staged.forward)}) {
      const Plan made = must(shared_engine().plan(args, plan, device()));
      EXPECT_LE(made.workspace_bytes() + made.saved_bytes(), least + extra);
      plans += made.explain();
    }
    expect_close(as_loss(of_loss, plan), expected_of_loss, DType::kBFloat16);
    expect_close(per_token(source, plan), expected, DType::kBFloat16);
  }
  for (const char* way : {"computed again", "is not saved", "it saves"})
    EXPECT_THAT(plans, HasSubstr(way));
}

TEST_P(LinearDivergence, SumsInTheGradientsOwnMemoryAreAsAccurateAsThoseInFp32) {
  DistillationCase source = make({.positions = 160,
                                  .hidden = 64,
                                  .teacher_hidden = 64,
                                  .vocab = 1001,
                                  .dtype = DType::kBFloat16});
  // As in real models, a few features dwarf their neighbours.
  Array& hidden = source.inputs.at("hidden");
  Array& weight = source.inputs.at("weight");
  for (int64_t i = 3; i < hidden.size(); i += 16) hidden.set(i, hidden.get(i) * 1024);
  for (int64_t i = 3; i < weight.size(); i += 16) weight.set(i, weight.get(i) / 1024);
  // Unequal weights would round the hidden states, and differently in each schedule.
  Array& upstream = source.inputs.at("grad_divergence");
  for (int64_t i = 0; i < upstream.size(); ++i) upstream.set(i, 1.0 / 48);
  const Array expected = reference::divergence(source).at("grad_weight");
  // The largest of the features' errors.
  const auto error_of = [&](const PlanOptions& plan, const tools::Layout& layout) {
    Stage stage = guarded(layout);
    const Array got =
        must(run_divergence_loss(shared_engine(), source, plan, stage)).at("grad_weight");
    std::array<double, 16> errors{};
    std::array<double, 16> sizes{};
    for (int64_t i = 0; i < got.size(); ++i) {
      errors[i % 16] += std::pow(got.get(i) - expected.get(i), 2);
      sizes[i % 16] += std::pow(expected.get(i), 2);
    }
    std::ranges::transform(errors, sizes, errors.begin(), std::divides{});
    return std::sqrt(std::ranges::max(errors));
  };
  const auto explain = [](const DistillationCase& of, const PlanOptions& plan) {
    Stage stage(device());
    return must(shared_engine().plan(StagedDistillation(of, stage).loss, plan, device())).explain();
  };
  const PlanOptions tight = options(jit::kProductScratchBytes + 480000);
  ASSERT_THAT(explain(source, tight), HasSubstr("its own sums"));
  const double in_fp32 = error_of(options(), {});
  EXPECT_LT(error_of(tight, {.guard = 64}), 1.05 * in_fp32);
  EXPECT_LT(error_of(tight, {.guard = 3, .row_padding = 5}), 1.05 * in_fp32);

  // As one of two ranks, whose other has no ids and so adds nothing.
  DistillationCase sharded = source;
  sharded.shard = {2, 0, 0, 1001, [](auto...) { return Status(); }};
  const PlanOptions with_shares = options(jit::kProductScratchBytes + 630000);
  ASSERT_THAT(explain(sharded, with_shares), HasSubstr("its own sums"));
  expect_close(as_loss(sharded, with_shares), reference::divergence(source), DType::kBFloat16);

  source.inputs.at("teacher_hidden").set(0, NAN);
  EXPECT_TRUE(std::isnan(as_loss(source, tight).at("grad_weight").get(0)));
}

TEST_P(LinearDivergence, ASavedStateServesTwoBackwardsOfItsOwnForward) {
  const DistillationCase source = make({.token_ids = true}, {DivergenceKind::kReverseKl});
  Stage stage = guarded();
  StagedDistillation staged(source, stage);
  SavedState saved{stage.scratch("saved", 1 << 20)};
  staged.forward.saved = staged.backward.saved = &saved;
  const auto run = [](ArgsRef args) { return shared_engine().run(args, options(), {}, device()); };
  EXPECT_THAT(message_of(run(staged.backward)), HasSubstr("has filled the saved state"));
  ASSERT_OK(run(staged.forward));
  for (int i = 0; i < 2; ++i) {
    ASSERT_OK(run(staged.backward));
    expect_close(must(collect_results(stage)), reference::divergence(source), DType::kFloat32);
  }
  staged.backward.distillation.kind = DivergenceKind::kJsd;
  EXPECT_THAT(message_of(run(staged.backward)), HasSubstr("other shapes or settings"));
}

GRPOJIT_TEST_ON(LinearDivergence, (std::vector<Venue>{{DeviceKind::kCpu, Route::kPortable},
                                                      {DeviceKind::kCuda, Route::kPortable}}));

// The student and the teacher of the workload `distill`, with no data.
LinearDivergenceLossArgs planned_distillation(int64_t tokens, int64_t hidden, int64_t vocab) {
  const auto bf16 = [](std::initializer_list<int64_t> shape) {
    return Tensor(nullptr, DType::kBFloat16, shape);
  };
  return {.head = {bf16({1, tokens, hidden}), bf16({vocab, hidden})},
          .teacher = {bf16({1, tokens, 5120}), bf16({vocab, 5120})},
          .gradients = {bf16({1, tokens, hidden}), bf16({vocab, hidden})}};
}

TEST(DivergencePlans, TheDefaultLimitTakesFourProductsWithOnePassOverTheWeightGradient) {
  const jit::DeviceInfo hopper{.target = must(parse_target("sm_90"))};
  const op::Plan plan = must(registry::plan_call(planned_distillation(8192, 2048, 151936), hopper,
                                                 {.limit = size_t{7900} << 20}));
  const distill::Schedule& schedule = std::any_cast<distill::Choices>(&plan.choices)->schedule;
  EXPECT_EQ(schedule.whole.chunk_rows, 8192);
  EXPECT_GE(schedule.whole.part_rows, 2048);
  EXPECT_EQ(schedule.slab.columns, 0);
}

TEST(DivergencePlans, OneGiBTakesFourProducts) {
  const jit::DeviceInfo hopper{.target = must(parse_target("sm_90"))};
  for (const int64_t hidden : {2048, 4096}) {
    const op::Plan plan = must(registry::plan_call(planned_distillation(8192, hidden, 151936),
                                                   hopper, {.limit = size_t{1} << 30}));
    const distill::Schedule& schedule = std::any_cast<distill::Choices>(&plan.choices)->schedule;
    EXPECT_GE(schedule.whole.part_rows, 256);
    EXPECT_EQ(schedule.slab.columns, 0) << plan.explain(plan, hopper);
  }
}

// Each plan has also passed `op::check_plan`.
TEST(DivergencePlans, FitTheirLimitOrNameOneThatDoes) {
  const jit::DeviceInfo hopper{.target = must(parse_target("sm_90"))};
  std::mt19937 random(1);
  const auto up_to = [&](int bits) {
    return 1 + int64_t(random() % (1U << (1 + random() % bits)));
  };
  for (int i = 0; i < 300; ++i) {
    LinearDivergenceLossArgs args = planned_distillation(up_to(18), up_to(13), up_to(18));
    if (i % 3 == 0) args.gradients.grad_weight.dtype = DType::kFloat32;
    if (i % 7 == 0) args.gradients.grad_weight = {};
    size_t limit = up_to(23) << 10;
    absl::StatusOr<op::Plan> plan = registry::plan_call(args, hopper, {.limit = limit});
    if (!plan.ok())
      plan = registry::plan_call(args, hopper, {.limit = limit = least_in(plan.status())});
    EXPECT_LE(must(plan).bytes[op::kWorkspace], limit);
  }
}

}  // namespace
}  // namespace grpojit::test
