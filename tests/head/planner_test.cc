// The planner is arithmetic, so these plan for an H100 on any machine.

#include <random>

#include "lib/head/kernels.h"
#include "lib/head/plan/planner.h"
#include "lib/head/plan/saved_bound.h"
#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

using head::Problem;

constexpr size_t kMiB = size_t{1} << 20;
constexpr size_t kDefaultLimit = 8000 * kMiB;
constexpr head::Shape kDense{8192, 8, 1024};

jit::DeviceInfo hopper() { return {"H100", must(parse_target("sm_90")), 132}; }

Problem dense_loss() {
  return {.kind = &head::kLinearGrpoLossKind,
          .vocab = 128256,
          .hidden = 4096,
          .dtype = DType::kBFloat16,
          .grad_input = true,
          .grad_weight = true,
          .objective = must(form_of({}, false))};
}

head::Schedule schedule_for(const Problem& problem, const head::Shape& shape, size_t limit) {
  return must(head::choose_schedule(problem, hopper(), shape, {limit}, Route::kAuto));
}

size_t bytes_of(const Problem& problem, const head::Shape& shape, const head::Schedule& schedule) {
  const head::Layout buffers = head::lay_out(problem, hopper().target, shape, schedule);
  return buffers.workspace_bytes + buffers.saved_bytes;
}

TEST(Planner, TakesTheFastestRouteThatFitsAndSaysWhy) {
  const auto explained = [](const Problem& problem, const head::Shape& shape, size_t limit) {
    const op::Plan plan = must(head::plan_request({problem, shape}, hopper(), {limit}));
    return plan.explain(plan, hopper());
  };
  Problem problem = dense_loss();
  EXPECT_THAT(explained(problem, kDense, kDefaultLimit), HasSubstr("fused route, in 1 chunk"));
  EXPECT_THAT(explained(problem, {81920, 80, 1024}, kDefaultLimit),
              HasSubstr("fused route, in 4 chunks"));
  EXPECT_THAT(explained(problem, kDense, 256 * kMiB),
              ::testing::ContainsRegex("lean route, in slabs of 8192 rows.*limit is 256.0 MiB"));
  EXPECT_LT(schedule_for(problem, kDense, 64 * kMiB).slab_rows, 8192);
  problem.dtype = DType::kFloat16;
  EXPECT_THAT(explained(problem, kDense, kDefaultLimit),
              ::testing::ContainsRegex("portable route.*the inputs are not bf16"));
}

TEST(Planner, SequenceObjectivesKeepThreeProductsWhileASequenceFits) {
  Problem problem = dense_loss();
  problem.objective.needs_sequence = true;
  EXPECT_EQ(schedule_for(problem, {81920, 10, 8192}, kDefaultLimit).route, Route::kFused);
  EXPECT_EQ(schedule_for(problem, {81920, 2, 40960}, kDefaultLimit).route, Route::kLean);
  problem.objective.entropy_quantile = true;
  EXPECT_EQ(schedule_for(problem, {81920, 10, 8192}, kDefaultLimit).route, Route::kLean);
}

TEST(Planner, LogprobsKeepScoresOnlyForABackwardThatTheyFit) {
  Problem problem{.kind = &head::kLinearLogprobsKind,
                  .vocab = 128256,
                  .hidden = 4096,
                  .dtype = DType::kBFloat16};
  EXPECT_LT(bytes_of(problem, kDense, schedule_for(problem, kDense, kDefaultLimit)), 64 * kMiB);
  problem.saved = true;
  EXPECT_EQ(schedule_for(problem, kDense, kDefaultLimit).route, Route::kFused);
  EXPECT_EQ(schedule_for(problem, kDense, 1000 * kMiB).route, Route::kLean);
}

TEST(Planner, AFrozenHeadCostsNoWeightProductOrMemory) {
  Problem problem = dense_loss();
  problem.grad_weight = false;
  const head::Schedule schedule = schedule_for(problem, kDense, 600 * kMiB);
  EXPECT_EQ(schedule.route, Route::kFused);
  EXPECT_THAT(problem.kind->families(problem, must(parse_target("sm_90")), schedule.route),
              ::testing::Not(::testing::Contains(op::Family(head::family::kWeightGradient))));
}

TEST(Planner, StaysWithinAnyLimitAndNamesTheLeastThatWorks) {
  std::mt19937 random(7);
  const auto below = [&](int bits) {
    return 1 + static_cast<int>(random() % (1U << random() % bits));
  };
  for (int i = 0; i < 2000; ++i) {
    Problem problem = dense_loss();
    problem.vocab = below(19);
    problem.hidden = 8 * below(11);
    problem.dtype = static_cast<DType>(random() % 3);
    for (bool* flag : {&problem.grad_input, &problem.grad_weight, &problem.grad_weight_fp32,
                       &problem.bias, &problem.objective.needs_sequence}) {
      *flag = random() % 2 == 0;
    }
    const int sequences = below(7);
    const int positions = below(13);
    const head::Shape shape{sequences * positions, sequences, positions};
    SCOPED_TRACE(concat(problem.text(), " over ", sequences, " by ", positions));
    const auto plan = [&](size_t limit) {
      return head::choose_schedule(problem, hopper(), shape, {limit}, Route::kAuto);
    };
    const size_t least = least_in(plan(0).status());
    ASSERT_FALSE(plan(least - 1).ok());
    for (const size_t limit : {least, least + below(31), least * below(8)}) {
      const head::Schedule schedule = must(plan(limit));
      ASSERT_LE(bytes_of(problem, shape, schedule), limit);
      const int shorter = 1 + static_cast<int>(random() % positions);
      const head::Shape smaller{sequences * shorter, sequences, shorter};
      ASSERT_LE(bytes_of(problem, smaller, must(shrink_schedule(problem, smaller, schedule))),
                bytes_of(problem, shape, schedule));
    }
  }
}

TEST(Planner, ALimitThatAForwardAcceptsServesEveryBackward) {
  std::mt19937 random(11);
  const auto below = [&](int bits) {
    return 1 + static_cast<int>(random() % (1U << random() % bits));
  };
  const auto toss = [&] { return random() % 2 == 0; };
  for (int i = 0; i < 3000; ++i) {
    jit::DeviceInfo device = hopper();
    if (toss()) device.target = must(parse_target(toss() ? "sm_80" : "host"));
    const bool linear = random() % 4 != 0;
    head::Request forward{
        .problem = {.kind = linear ? &head::kLinearLogprobsKind : &head::kLogprobsKind,
                    .vocab = below(18),
                    .hidden = linear ? 8 * below(10) : 0,
                    .dtype = static_cast<DType>(random() % 3),
                    .bias = linear && toss(),
                    .scored = toss(),
                    .support = toss()}};
    Problem& problem = forward.problem;
    problem.vocabulary_entropy = problem.support && toss();
    const int tokens = below(14);
    forward.shape = {tokens,
                     1,
                     tokens,
                     0,
                     problem.support ? tokens * below(12) : 0,
                     problem.scored ? tokens * below(6) : 0};
    problem.saved = linear && !problem.support;
    forward.facts = {.frozen_head = toss(), .has_backward = linear};
    const Route route = linear && random() % 4 == 0 ? Route::kPortable : Route::kAuto;
    const auto plan = [&](const head::Request& request, size_t limit) {
      return head::make_choices(request, device, {.limit = limit, .route = route});
    };
    const size_t least = least_in(plan(forward, 0).status());
    const size_t limit = toss() ? least : least * below(6) + below(24);
    SCOPED_TRACE(concat(problem.text(), " of ", tokens, " on ", device.target.name, " in ", limit));
    const head::Choices chosen = must(plan(forward, limit));
    head::Request backward = forward;
    backward.facts = {.has_entropy_gradient = toss(),
                      .held = problem.saved ? saved_by(chosen) : head::Saved::kNothing,
                      .saved_route = chosen.schedule.route,
                      .kept_columns = chosen.schedule.kept_columns};
    Problem& wanted = backward.problem;
    wanted.kind = linear ? &head::kLinearLogprobsBackwardKind : &head::kLogprobsBackwardKind;
    wanted.grad_input = true;
    wanted.grad_weight = linear && !forward.facts.frozen_head;
    wanted.grad_weight_fp32 = wanted.grad_weight && (toss() || wanted.dtype == DType::kFloat32);
    wanted.grad_bias = wanted.grad_weight && wanted.bias;
    wanted.vocabulary_entropy_gradient = wanted.vocabulary_entropy &=
        backward.facts.has_entropy_gradient;
    ASSERT_OK(plan(backward, limit).status());
  }
}

TEST(Planner, SortsForAToleranceOnlyWhereThatPays) {
  const auto sorts = [](int hidden, bool trained, int tokens, Route route) {
    head::Request call{dense_loss(), {tokens, 1, tokens}};
    call.problem.vocab = 49152;
    call.problem.hidden = hidden;
    call.problem.grad_weight = trained;
    call.problem.has_tolerance = true;
    return must(head::make_choices(call, hopper(), {.limit = kDefaultLimit, .route = route}))
        .schedule.staircase;
  };
  EXPECT_TRUE(sorts(4096, false, 8192, Route::kAuto));
  EXPECT_TRUE(sorts(960, true, 8192, Route::kAuto));
  EXPECT_FALSE(sorts(960, false, 8192, Route::kAuto));
  EXPECT_FALSE(sorts(4096, true, 64, Route::kAuto));
  EXPECT_TRUE(sorts(960, false, 8192, Route::kFused));
}

using Plans = VenueTest;

TEST_P(Plans, OneServesEverySmallerCallAndOutlivesItsRuntime) {
  const auto with_args = [](const Case& source, Stage& stage, auto use) {
    StagedCase staged(source, stage);
    return is_linear() ? use(staged.linear_grpo_loss()) : use(staged.grpo_loss());
  };
  const Case largest = random_case(fitted({.sequences = 4, .positions = 50}), 1);
  Stage first(device());
  const Plan plan = with_args(largest, first, [&](ArgsRef args) {
    return *Runtime(runtime_options()).plan(args, squeezed(largest, 0.5));
  });
  EXPECT_EQ(plan.max_tokens(), 200);
  EXPECT_EQ(plan.route(), GetParam().route);

  const auto run = [&](const Case& source, size_t workspace_bytes) {
    Stage stage(device());
    const Status status = with_args(source, stage, [&](ArgsRef args) {
      return plan.run(args, {nullptr, stage.scratch("workspace", workspace_bytes)});
    });
    if (status.ok())
      expect_close(must(collect_results(stage)), reference::loss(source), source.rows().dtype);
    return status.message();
  };
  for (const auto& [sequences, positions] :
       {std::pair(4, 50), std::pair(1, 3), std::pair(100, 2), std::pair(1, 190)}) {
    EXPECT_EQ(run(random_case(fitted({.sequences = sequences, .positions = positions}), 2),
                  plan.workspace_bytes()),
              "");
  }
  EXPECT_THAT(run(largest, plan.workspace_bytes() - 1),
              HasSubstr(concat("the call needs ", plan.workspace_bytes())));
  EXPECT_THAT(
      run(random_case(fitted({.sequences = 4, .positions = 51}), 3), plan.workspace_bytes()),
      HasSubstr("up to 200 tokens"));
  EXPECT_THAT(run(random_case(fitted({.vocab = 54}), 4), plan.workspace_bytes()),
              ::testing::ContainsRegex("vocab=53.*vocab=54"));
}

GRPOJIT_TEST_ON(Plans, all_venues());

TEST(Planner, ASavedBoundCoversItsWholeRangeOfTokens) {
  Problem problem = dense_loss();
  problem.kind = &head::kLinearLogprobsKind;
  problem.grad_input = problem.grad_weight = false;
  problem.saved = true;
  const head::Budget budget{.limit = 1024 * kMiB};
  const auto bound_at = [&](int tokens) {
    return must(head::bound_saved_state({problem, {tokens, 1, tokens}}, hopper(), {budget.limit}));
  };
  // The ranges tile the token counts: all scores saved, then some, then none.
  int64_t next = 0;
  while (next < 100000) {
    const op::SavedBound bound = bound_at(static_cast<int>(std::max<int64_t>(next, 1)));
    ASSERT_EQ(bound.min_tokens, next);
    const int64_t last = std::min<int64_t>(bound.max_tokens, 100000);
    for (const int64_t tokens : {next, (next + last) / 2, last}) {
      const head::Shape shape{static_cast<int>(tokens), 1, static_cast<int>(tokens)};
      const size_t allowed = bound.fixed_bytes + bound.bytes_per_token * tokens;
      // A forward keeps no more scores than its state holds, but must then still find a route.
      const head::Schedule schedule = must(head::choose_schedule(
          problem, hopper(), shape, {.limit = budget.limit, .saved = allowed}, Route::kAuto));
      const head::Schedule free = schedule_for(problem, shape, budget.limit);
      EXPECT_EQ(schedule.route, free.route) << tokens;
      EXPECT_LE(allowed, budget.limit) << tokens;
      if (free.kept_columns == 0 || tokens == bound.max_tokens) {
        const size_t needed = head::lay_out(problem, hopper().target, shape, free).saved_bytes;
        EXPECT_LE(needed, allowed) << tokens;
        EXPECT_LE(allowed, needed + kMiB) << tokens;
      }
    }
    next = last + 1;
  }
}

TEST(Planner, ShortChunksLeaveRoomToFillTheGpu) {
  Problem problem = dense_loss();
  problem.hidden = 896;
  problem.grad_weight = false;
  for (size_t limit = 90 * kMiB; limit < 600 * kMiB; limit += 3 * kMiB) {
    const head::Schedule schedule = schedule_for(problem, kDense, limit);
    if (schedule.route != Route::kFused) continue;
    EXPECT_GE(schedule.split_tiles, hopper().multiprocessors) << limit / kMiB;
  }
}

TEST(Planner, KeepsAsManyScoresAsFit) {
  Problem problem = dense_loss();
  problem.kind = &head::kLinearLogprobsKind;
  problem.grad_input = problem.grad_weight = false;
  problem.saved = true;
  for (const size_t limit : {500 * kMiB, 1000 * kMiB, 1500 * kMiB}) {
    const head::Schedule schedule = schedule_for(problem, kDense, limit);
    const size_t kept = size_t{2} * kDense.tokens * schedule.kept_columns;
    EXPECT_LT(kept, limit);
    EXPECT_GT(kept, limit - 300 * kMiB);
  }
}

TEST(Planner, ABackwardTakesAllRowsAtOnceBesideItsKeptScores) {
  Problem backward = dense_loss();
  backward.kind = &head::kLinearLogprobsBackwardKind;
  backward.saved = true;
  const auto slab_rows = [&](size_t limit, bool has_kept_scores) {
    const head::Budget budget{.limit = limit, .has_kept_scores = has_kept_scores};
    return must(head::choose_schedule(backward, hopper(), kDense, budget, Route::kLean)).slab_rows;
  };
  EXPECT_LT(slab_rows(200 * kMiB, false), kDense.tokens);
  EXPECT_EQ(slab_rows(200 * kMiB, true), kDense.tokens);
  EXPECT_LT(slab_rows(100 * kMiB, true), kDense.tokens);
}

TEST(Planner, TheLeanRouteTakesNoMoreThanHelps) {
  const head::Schedule schedule =
      must(head::choose_schedule(dense_loss(), hopper(), kDense, {16000 * kMiB}, Route::kLean));
  EXPECT_LT(bytes_of(dense_loss(), kDense, schedule), 600 * kMiB);
}

}  // namespace
}  // namespace grpojit::test
