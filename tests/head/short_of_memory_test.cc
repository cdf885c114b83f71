// What the linear operations do when the scores do not fit: save a frozen head's hidden gradient,
// keep some of the scores, and borrow the weight gradient.

#include "lib/jit/forwarding_device.h"
#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

Case many_tokens(const CaseShape& shape, unsigned seed) {
  Case source = random_case(shape, seed);
  reference::add_per_token(source, "grad_logprobs", -1, 1, seed);
  Array& upstream = source.inputs.at("grad_logprobs");
  for (int64_t i = 0; i < upstream.size(); i += 3) upstream.set(i, 0);
  return source;
}

class ShortOfMemory : public VenueTest {
 protected:
  static Case wide(unsigned seed) {
    return many_tokens(
        fitted({.sequences = 5, .positions = 131, .hidden = 24, .vocab = 4100, .bias = true}),
        seed);
  }

  static Plan forward_plan(const Case& source, const PlanOptions& plan, bool frozen) {
    Stage stage(device());
    SavedState saved;
    LinearLogprobsArgs args = StagedCase(source, stage).linear_logprobs();
    args.saved = &saved;
    args.head.frozen = frozen;
    return must(shared_engine().plan(args, plan, device()));
  }

  // Just too little for all the scores.
  static PlanOptions without_scores(const Case& source) {
    return options(forward_plan(source, options(), false).saved_bytes());
  }

  static void check_frozen(const Case& source, const PlanOptions& plan) {
    Stage stage(device());
    Arrays expected = reference::logprobs(source);
    expected.erase("grad_weight");
    expected.erase("grad_bias");
    expect_close(must(run_case_logprobs(shared_engine(), source, plan, stage, true)).results,
                 expected, source.rows().dtype);
  }
};

using FrozenHead = ShortOfMemory;

TEST_P(FrozenHead, SavesItsHiddenGradientInPlaceOfTheScores) {
  const Case source = wide(1);
  PlanOptions plan = without_scores(source);
  plan.route = GetParam().route == Route::kFused ? Route::kAuto : plan.route;
  const Plan forward = forward_plan(source, plan, true);
  EXPECT_EQ(forward.route(), GetParam().route);
  EXPECT_LT(forward.saved_bytes(), *plan.workspace_limit / 10);
  EXPECT_LE(forward.saved_bytes() + forward.workspace_bytes(), *plan.workspace_limit);
  check_frozen(source, plan);
}

TEST_P(FrozenHead, KeepsItsScoresWhereTheyFit) {
  const Case source = wide(2);
  EXPECT_EQ(forward_plan(source, options(), true).saved_bytes(),
            forward_plan(source, options(), false).saved_bytes());
  check_frozen(source, options());
}

TEST_P(FrozenHead, ABackwardThatWantsMoreComputesItAgain) {
  Case source = wide(3);
  const PlanOptions plan = without_scores(source);
  reference::add_per_token(source, "grad_entropy", -1, 1, 3);
  check_frozen(source, plan);
}

TEST_P(FrozenHead, OneStateServesSeveralBackwardsOfPlans) {
  Case source = wide(4);
  const PlanOptions plan = without_scores(source);
  Stage stage(device());
  StagedCase staged(source, stage);
  SavedState saved;
  LinearLogprobsArgs forward = staged.linear_logprobs();
  LinearLogprobsBackwardArgs backward = staged.linear_logprobs_backward();
  forward.saved = backward.saved = &saved;
  forward.head.frozen = backward.head.frozen = true;
  backward.gradients = {.grad_hidden = backward.gradients.grad_hidden};
  const Plan first = must(shared_engine().plan(forward, plan, device()));
  const Plan second = must(shared_engine().plan(backward, plan, device()));
  saved.buffer = stage.scratch("saved", first.saved_bytes());
  const Launch launch{nullptr, stage.scratch("workspace", std::max(first.workspace_bytes(),
                                                                   second.workspace_bytes()))};
  ASSERT_EQ(first.run(forward, launch).message(), "");
  for (const unsigned seed : {5U, 6U}) {
    reference::add_per_token(source, "grad_logprobs", 0, 2, seed);
    backward.upstream.grad_logprobs =
        stage.input(concat("upstream", seed), source.inputs.at("grad_logprobs"));
    ASSERT_EQ(second.run(backward, launch).message(), "");
    expect_close(must(collect_results(stage)),
                 {{"grad_hidden", reference::logprobs(source).at("grad_hidden")}},
                 source.rows().dtype);
  }
}

std::vector<Venue> venues_where(bool lean) {
  std::vector<Venue> venues = linear_venues();
  std::erase_if(venues, [&](const Venue& venue) { return head::is_lean(venue.route) != lean; });
  return venues;
}

GRPOJIT_TEST_ON(FrozenHead, venues_where(false));

using Lean = ShortOfMemory;

TEST_P(Lean, AnyShareOfTheScoresMayBeKept) {
  const Case source = wide(7);
  const PlanOptions automatic{{GetParam().device}};
  const size_t scores = forward_plan(source, automatic, false).saved_bytes();
  size_t saved = 0;
  for (const size_t percent : {50, 75, 100}) {
    PlanOptions plan = is_wgmma() ? automatic : options();
    plan.workspace_limit = scores * percent / 100 + (on_gpu() && !is_wgmma() ? 4 << 20 : 0);
    const Plan forward = forward_plan(source, plan, false);
    EXPECT_EQ(forward.route(), GetParam().route);
    if (is_wgmma()) {
      EXPECT_GT(forward.saved_bytes(), std::exchange(saved, forward.saved_bytes()));
    }
    check_logprobs(source, plan);
  }
}

// The less room the backward has, the more of the weight gradient it borrows: here up to half,
// which includes the rows of columns whose scores were kept.
TEST_P(Lean, ABackwardMayHaveAnyRoomBesideTheKeptScores) {
  if (!is_wgmma()) GTEST_SKIP() << "only the wgmma route keeps scores";
  const Case source = many_tokens(
      fitted({.sequences = 5, .positions = 131, .hidden = 256, .vocab = 4100, .bias = true}), 14);
  Arrays expected = reference::logprobs(source);
  std::erase_if(expected, [](const auto& item) { return !item.first.starts_with("grad_"); });
  PlanOptions plan{{GetParam().device}};
  plan.workspace_limit = forward_plan(source, plan, false).saved_bytes();
  const Plan first = forward_plan(source, plan, false);
  ASSERT_EQ(first.route(), GetParam().route);
  for (const size_t spare_kib : {400, 700, 1000, 1300, 2000}) {
    SCOPED_TRACE(spare_kib);
    Stage stage(device());
    StagedCase staged(source, stage);
    SavedState saved{.buffer = stage.scratch("saved", first.saved_bytes())};
    LinearLogprobsArgs forward = staged.linear_logprobs();
    LinearLogprobsBackwardArgs backward = staged.linear_logprobs_backward();
    forward.saved = backward.saved = &saved;
    ASSERT_OK(shared_engine().run(forward, plan, {}, device()));
    const PlanOptions tighter = options(first.saved_bytes() + (spare_kib << 10));
    ASSERT_OK(shared_engine().run(backward, tighter, {}, device()));
    expect_close(must(collect_results(stage)), expected, source.rows().dtype);
  }
}

// The weight gradient is many times the workspace, so slabs and sums go there.
TEST_P(Lean, BorrowsOnlyAWeightGradientThatItOverwrites) {
  const Case source = many_tokens(
      fitted({.sequences = 3, .positions = 101, .hidden = 200, .vocab = 2900, .bias = true}), 8);
  const Arrays expected = reference::loss(source);
  for (const double share : {0.0, 0.05, 0.3}) {
    SCOPED_TRACE(share);
    const PlanOptions plan = squeezed(source, share);
    for (const int row_padding : {0, 8}) {
      const auto layout = [&](const std::string& name) {
        return tools::Layout{.guard = 64, .row_padding = name == "grad_weight" ? row_padding : 0};
      };
      expect_close(run_loss(source, plan, layout), expected, source.rows().dtype);
    }
  }
  check_logprobs(source, squeezed(source, 0.1));
}

// Adds up the multiplications of the matrix library's GEMMs, which the wgmma routes have none of.
class CountingDevice final : public jit::ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  absl::Status multiply(const jit::Product& product, jit::Stream stream) override {
    multiplications += product.a.rows * product.a.columns * product.out.columns;
    return ForwardingDevice::multiply(product, stream);
  }

  int64_t multiplications = 0;
};

GRPOJIT_TEST_ON(Lean, venues_where(true));

// The fp32 sums of all rows fit neither in the limit nor in the weight gradient.
class LongBatch : public VenueTest {
 protected:
  static constexpr CaseShape kShape{.sequences = 27,
                                    .positions = 37,
                                    .hidden = 200,
                                    .vocab = 1100,
                                    .bias = true,
                                    .masked = 0.05,
                                    .zero_advantages = 0.05};

  static tools::Layout guarded(const std::string& /*name*/) { return {.guard = 64}; }

  void expect_four_gemms() const {
    EXPECT_LE(counting_->multiplications,
              4 * kShape.sequences * kShape.positions * kShape.hidden * kShape.vocab);
  }

  jit::Device& counted_device() { return counting_.emplace(device()); }

 private:
  std::optional<CountingDevice> counting_;
};

TEST_P(LongBatch, ALossTakesFourGemms) {
  Case source = random_case(fitted(kShape), 9);
  for (const auto level : {ImportanceSamplingLevel::kToken, ImportanceSamplingLevel::kSequence}) {
    source.objective.importance_sampling_level = level;
    Stage stage(counted_device(), guarded);
    expect_close(must(run_case(shared_engine(), source, squeezed(source, 0.05), stage)).results,
                 reference::loss(source), source.rows().dtype);
    expect_four_gemms();
  }
}

TEST_P(LongBatch, ABackwardWithNoSavedStateTakesFourGemms) {
  CaseShape shape = fitted(kShape);
  shape.dtype = dtypes().back();
  Case source = random_case(shape, 10);
  reference::add_per_token(source, "grad_logprobs", -1, 1, 10);
  reference::add_per_token(source, "grad_entropy", -1, 1, 11);
  reference::add_id_lists(source, "score", 3, /*flat=*/false, 12);
  reference::add_score_upstream(source, 13);
  Stage stage(counted_device(), guarded);
  const LinearLogprobsBackwardArgs args = StagedCase(source, stage).linear_logprobs_backward();
  ASSERT_OK(shared_engine().run(args, squeezed(args, 0.01), {}, stage.device()));
  Arrays expected = reference::logprobs(source);
  std::erase_if(expected, [](const auto& item) { return !item.first.starts_with("grad_"); });
  expect_close(must(collect_results(stage)), expected, shape.dtype);
  expect_four_gemms();
}

GRPOJIT_TEST_ON(LongBatch, venues_where(true));

}  // namespace
}  // namespace grpojit::test
