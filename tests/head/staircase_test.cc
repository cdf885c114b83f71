// `gradient_tolerance` saves work, holds on any input, and changes nothing but the two gradients.

#include <cmath>

#include "tests/support/venue.h"
#include "tools/reference/policies.h"

namespace grpojit::test {
namespace {

using reference::Policy;
using reference::policy_case;
using reference::with_upstream;

double norm_of(const Array& array, const Array* less, int64_t first, int64_t count) {
  double sum = 0;
  for (int64_t i = first; i < first + count; ++i)
    sum += std::pow(array.get(i) - (less != nullptr ? less->get(i) : 0), 2);
  return std::sqrt(sum);
}

double added_error(const Array& got, const Array& exact) {
  return norm_of(got, &exact, 0, exact.size()) / norm_of(exact, nullptr, 0, exact.size());
}

// Each row's own relative error, for the rows that have a gradient.
std::map<int64_t, double> row_errors(const Array& got, const Array& exact) {
  const int64_t width = exact.shape.back();
  std::map<int64_t, double> errors;
  for (int64_t row = 0; row < exact.size() / width; ++row) {
    if (const double norm = norm_of(exact, nullptr, row * width, width); norm > 0)
      errors[row] = norm_of(got, &exact, row * width, width) / norm;
  }
  return errors;
}

Case tolerating(Case source, double tolerance) {
  source.gradient_tolerance = tolerance;
  return source;
}

class Staircase : public VenueTest {
 protected:
  static Case policy(Policy kind, unsigned seed, int64_t positions = 0) {
    return policy_case(kind,
                       {.positions = positions > 0 ? positions : (on_gpu() ? 202 : 66),
                        .dtype = dtypes()[seed % dtypes().size()]},
                       seed);
  }

  // The gradients are in fp32, so that their rounding does not hide what was left out.
  static void widen(HeadGradients& gradients, Stage& stage) {
    for (auto [name, tensor] : {std::pair("hidden_in_fp32", &gradients.grad_hidden),
                                std::pair("weight_in_fp32", &gradients.grad_weight)}) {
      if (!tensor->present()) continue;
      *tensor = stage.output(name, DType::kFloat32,
                             {std::begin(tensor->shape), std::begin(tensor->shape) + tensor->rank});
    }
  }

  static Arrays run(const Case& source, const PlanOptions& plan = options(), bool frozen = false) {
    Stage stage(device());
    StagedCase staged(source, stage);
    if (source.is_loss()) {
      LinearGrpoLossArgs args = staged.linear_grpo_loss();
      widen(args.gradients, stage);
      must(plan_and_run(shared_engine(), args, plan, stage));
      return must(collect_results(stage));
    }
    SavedState saved;
    LinearLogprobsArgs forward = staged.linear_logprobs();
    LinearLogprobsBackwardArgs backward = staged.linear_logprobs_backward();
    forward.saved = backward.saved = &saved;
    forward.head.frozen = frozen;
    if (frozen) backward.gradients.grad_weight = {};
    widen(backward.gradients, stage);
    saved.buffer =
        stage.scratch("saved", must(shared_engine().plan(forward, plan, device())).saved_bytes());
    must(plan_and_run(shared_engine(), forward, plan, stage));
    must(plan_and_run(shared_engine(), backward, plan, stage));
    return must(collect_results(stage));
  }

  // Returns the shares of the work that were done.
  static std::array<double, 2> check(const Case& source, double tolerance, Arrays exact,
                                     const PlanOptions& plan = options()) {
    Arrays results = run(tolerating(source, tolerance), plan);
    for (const char* name : {"hidden_in_fp32", "weight_in_fp32"}) {
      EXPECT_LE(added_error(results.at(name), exact.at(name)), tolerance) << name;
      exact.erase(name);
    }
    expect_same_bits(results, exact);
    return {results.at("gradient_work").get(0), results.at("gradient_work").get(1)};
  }

  static std::array<double, 2> check(const Case& source, double tolerance) {
    return check(source, tolerance, run(source));
  }

  static Plan plan_of(const Case& source, const PlanOptions& plan) {
    Stage stage(device());
    return must(shared_engine().plan(StagedCase(source, stage).linear_grpo_loss(), plan, device()));
  }
};

using ::testing::Each;
using ::testing::Lt;

TEST_P(Staircase, APeakedPolicySavesMoreAsTheToleranceGrows) {
  for (unsigned seed = 0; seed < dtypes().size(); ++seed) {
    const Case source = policy(Policy::kPeaked, seed);
    const Arrays exact = run(source);
    const std::array<double, 2> tight = check(source, 1e-3, exact);
    const std::array<double, 2> loose = check(source, 2e-2, exact);
    EXPECT_THAT(tight, Each(Lt(0.9))) << seed;
    EXPECT_LT(loose[0], tight[0]) << seed;
    EXPECT_LT(loose[1], tight[1]) << seed;
  }
}

TEST_P(Staircase, AFlatPolicyIsExact) {
  const Case source = policy(Policy::kFlat, 1);
  const Arrays results = run(tolerating(source, 2e-3));
  expect_same_bits(results, run(source));
  EXPECT_EQ(results.at("gradient_work").get(0), 1);
  EXPECT_EQ(results.at("gradient_work").get(1), 1);
}

TEST_P(Staircase, TheToleranceHoldsOnAnyPolicy) {
  unsigned seed = 0;
  for (const Policy kind : {Policy::kMixed, Policy::kLargeMeanRow, Policy::kAlignedTails,
                            Policy::kAlikeCandidates, Policy::kCancellingTokens}) {
    const Case source = policy(kind, ++seed);
    const Arrays exact = run(source);
    for (const double tolerance : {2e-3, 3e-2, 0.3}) {
      SCOPED_TRACE(concat("policy ", static_cast<int>(kind), ", tolerance ", tolerance));
      EXPECT_LT(check(source, tolerance, exact)[0], 1);
    }
  }
}

TEST_P(Staircase, ItHoldsAtAnyScaleOfTheUpstreamGradient) {
  const Case source = policy(Policy::kPeaked, 0);
  const std::array<double, 2> work = check(with_upstream(source), 2e-3);
  EXPECT_THAT(work, Each(Lt(0.9)));
  for (const double scale : {0x1p-70, 0x1p60})
    EXPECT_EQ(check(with_upstream(source, scale), 2e-3), work) << scale;
}

TEST_P(Staircase, ItHoldsUnderAnEntropyBonusASoftcapAndScoreIds) {
  Case source = policy(Policy::kPeaked, 4);
  source.objective.entropy_coef = 0.3;
  source.transform.logit_softcap = 60;
  source.inputs["bias"] = Array(DType::kFloat32, {source.inputs.at("weight").shape[0]});
  EXPECT_THAT(check(source, 5e-3), Each(Lt(1)));
  source = with_upstream(source);
  reference::add_id_lists(source, "score", 3, false, 4);
  reference::add_score_upstream(source, 4);
  EXPECT_LT(check(source, 5e-3)[0], 1);
}

TEST_P(Staircase, RoundedGradientsMatchTheReferenceAndRepeat) {
  const Case source = tolerating(
      policy_case(Policy::kPeaked, {.positions = 66, .dtype = DType::kBFloat16}, 5), 2e-3);
  const Arrays results = run_loss(source);
  expect_close(results, reference::loss(source), DType::kBFloat16);
  expect_same_bits(run_loss(source), results);
  EXPECT_LT(results.at("gradient_work").get(1), 0.9);
}

TEST_P(Staircase, ItAddsToAGradientThatIsAlreadyThere) {
  const Case source = tolerating(policy(Policy::kPeaked, 1), 2e-3);
  Stage stage(device());
  LinearGrpoLossArgs args = StagedCase(source, stage).linear_grpo_loss();
  widen(args.gradients, stage);
  must(plan_and_run(shared_engine(), args, options(), stage));
  Array twice = must(stage.download()).at("weight_in_fp32");
  for (int64_t i = 0; i < twice.size(); ++i) twice.set(i, 2 * twice.get(i));
  args.gradients.accumulate = true;
  must(plan_and_run(shared_engine(), args, options(), stage));
  const Arrays results = must(collect_results(stage));
  EXPECT_TRUE(results.at("weight_in_fp32") == twice);
  EXPECT_LT(results.at("gradient_work").get(1), 0.9);
}

TEST_P(Staircase, RareIdsKeepTheirOwnGradients) {
  const Case source = policy(Policy::kPeaked, 0);
  const Array exact = run(source).at("weight_in_fp32");
  const auto errors = row_errors(run(tolerating(source, 2e-3)).at("weight_in_fp32"), exact);
  const Array& ids = source.inputs.at("token_ids");
  for (int64_t token = 0; token < ids.size(); ++token) {
    if (source.inputs.at("mask").get(token) * source.inputs.at("advantages").get(token) == 0)
      continue;
    EXPECT_LT(errors.at(static_cast<int64_t>(ids.get(token))), 1e-4) << "a target's is exact";
  }
  const int64_t width = exact.shape[1];
  const double average =
      norm_of(exact, nullptr, 0, exact.size()) / std::sqrt(static_cast<double>(exact.shape[0]));
  int rare = 0;
  for (const auto& [id, error] : errors) {
    const double size = norm_of(exact, nullptr, id * width, width) / average;
    if (size < 1e-3 || size > 1e-2) continue;
    EXPECT_LT(error, 0.3) << id;
    ++rare;
  }
  EXPECT_GT(rare, 100);
}

TEST_P(Staircase, ALimitThatHoldsOnlyChunksStillSaves) {
  if (on_gpu() && !is_wgmma()) GTEST_SKIP() << "cuBLASLt's chunks do not shrink";
  const Case source = policy(Policy::kPeaked, 0, on_gpu() ? 1200 : 140);
  const PlanOptions plan =
      options(plan_of(tolerating(source, 2e-3), options()).workspace_bytes() / 8 * 7);
  const Plan chunked = plan_of(tolerating(source, 2e-3), plan);
  EXPECT_THAT(chunked.explain(), HasSubstr("chunks"));
  EXPECT_LE(chunked.workspace_bytes(), *plan.workspace_limit);
  EXPECT_THAT(check(source, 2e-3, run(source, plan), plan), Each(Lt(0.95)));
  Case rounded = source;
  rounded.gradient_tolerance = 2e-3;
  EXPECT_LT(
      added_error(run_loss(rounded, plan).at("grad_weight"), run(source).at("weight_in_fp32")),
      4e-3);
}

TEST_P(Staircase, WithoutRoomItIsExactAndSaysSo) {
  const Case source = policy(Policy::kPeaked, 0, 20);
  const PlanOptions plan = options(plan_of(source, options()).workspace_bytes());
  EXPECT_THAT(plan_of(tolerating(source, 2e-3), plan).explain(), HasSubstr("no room to sort"));
  EXPECT_THAT(check(source, 2e-3, run(source, plan), plan), Each(1));
}

// Such a forward cannot know the upstream gradient, so any one row may turn out to be all of it.
TEST_P(Staircase, AFrozenHeadThatSavesItsHiddenGradientBoundsEachRow) {
  if (on_gpu() && !is_wgmma()) GTEST_SKIP() << "cuBLASLt's chunks do not shrink";
  const int64_t positions = on_gpu() ? 2000 : 400;
  const Case source = with_upstream(policy(Policy::kPeaked, 0, positions));
  PlanOptions plan = options(4 * positions * 4500 * (on_gpu() ? 2 : 4));
  if (on_gpu()) plan.route = Route::kFused;
  const Arrays results = run(tolerating(source, 1e-2), plan, /*frozen=*/true);
  const Arrays exact = run(source, plan, /*frozen=*/true);
  EXPECT_TRUE(results.at("logprobs") == exact.at("logprobs"));
  for (const auto& [row, error] :
       row_errors(results.at("hidden_in_fp32"), exact.at("hidden_in_fp32")))
    EXPECT_LE(error, 1e-2) << row;
  EXPECT_LT(results.at("gradient_work").get(0), 0.9);
  EXPECT_EQ(results.at("gradient_work").get(1), 0);
}

TEST_P(Staircase, ANaNStillReachesTheGradients) {
  Case source = with_upstream(policy(Policy::kPeaked, 0, 20));
  source.inputs.at("mask").set(5, 1);
  source.inputs.at("grad_logprobs").set(5, std::nan(""));
  expect_same_bits(run(tolerating(source, 2e-3)), run(source));
}

TEST_P(Staircase, NoRowWithAGradientGivesZeros) {
  const Arrays results = run(tolerating(with_upstream(policy(Policy::kPeaked, 0, 20), 0), 2e-3));
  for (const char* name : {"hidden_in_fp32", "weight_in_fp32"})
    EXPECT_EQ(norm_of(results.at(name), nullptr, 0, results.at(name).size()), 0) << name;
}

TEST_P(Staircase, AToleranceOutOfRangeIsRefused) {
  Stage stage(device());
  const Case source = policy(Policy::kFlat, 0, 2);
  LinearGrpoLossArgs args = StagedCase(source, stage).linear_grpo_loss();
  for (const double tolerance : {-1e-3, 2.0, std::nan("")}) {
    args.head.gradient_tolerance = tolerance;
    EXPECT_THAT(message_of(shared_engine().plan(args, options(), device()).status()),
                HasSubstr("gradient_tolerance is "));
  }
}

std::vector<Venue> staircase_venues() {
  std::vector<Venue> venues = linear_venues();
  std::erase_if(venues, [](const Venue& venue) { return head::is_lean(venue.route); });
  return venues;
}

GRPOJIT_TEST_ON(Staircase, staircase_venues());

}  // namespace
}  // namespace grpojit::test
