// A NaN or an infinity at a live token gives the right result, or a loss that is not finite.

#include <cmath>
#include <limits>

#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

class NotFinite : public VenueTest {
 protected:
  static constexpr double kInf = std::numeric_limits<double>::infinity();

  static Case plain_case() {
    Case source = random_case(fitted({.masked = 0}), 1);
    reference::add_per_token(source, "importance_weights", 0.9, 1.1, 2);
    reference::add_per_token(source, "sampling_logprobs", -3, 0, 3);
    return source;
  }

  static Case spoiled(Case source, const std::string& name, double value, int64_t token = 8) {
    source.inputs.at(name).set(token, value);
    return source;
  }

  static double loss_of(const Case& source) { return run_loss(source).at("loss").get(0); }

  static bool has_finite_gradients(const Arrays& results) {
    for (const auto& [name, array] : results) {
      for (int64_t i = 0; name.starts_with("grad_") && i < array.size(); ++i) {
        if (!std::isfinite(array.get(i))) return false;
      }
    }
    return true;
  }

  // Each loss type alone, and under masks that drop most tokens.
  static std::vector<Objective> objectives() {
    std::vector<Objective> all;
    for (size_t i = 0; i < names_of(LossType{}).size(); ++i) {
      Objective objective{
          .loss_type = static_cast<LossType>(i), .beta = 0.1, .max_completion_length = 9};
      all.push_back(objective);
      objective.top_entropy_quantile = 0.01;
      objective.off_policy_mask_threshold = -1e30;
      all.push_back(objective);
    }
    return all;
  }
};

TEST_P(NotFinite, ANanThatIsReadReachesTheLossThroughEveryClipAndMask) {
  Case source = plain_case();
  for (const Objective& objective : objectives()) {
    source.objective = objective;
    for (const double advantage : {-1.0, 0.0, 1.0}) {
      source.inputs.at("advantages").set(8, advantage);
      for (const std::string name :
           {"advantages", "old_logprobs", "ref_logprobs", "importance_weights"}) {
        const bool read = name != "old_logprobs" || objective.loss_type != LossType::kReinforce;
        EXPECT_EQ(std::isnan(loss_of(spoiled(source, name, NAN))), read)
            << name << " under " << name_of(objective.loss_type);
      }
      const std::string rows = is_linear() ? "hidden" : "logits";
      EXPECT_TRUE(std::isnan(loss_of(spoiled(source, rows, NAN, 8 * source.rows().shape.back()))));
    }
  }
}

TEST_P(NotFinite, AFiniteLossHasFiniteGradients) {
  std::vector<Objective> all = objectives();
  for (size_t i = 0; i < names_of(KlEstimator{}).size(); ++i)
    all.push_back({.beta = 0.1, .kl_estimator = static_cast<KlEstimator>(i)});
  Case source = plain_case();
  int finite = 0;
  for (const Objective& objective : all) {
    source.objective = objective;
    for (const char* name : {"advantages", "old_logprobs", "ref_logprobs", "importance_weights",
                             "sampling_logprobs"}) {
      for (const double value : {-kInf, kInf}) {
        const Arrays results = run_loss(spoiled(source, name, value));
        if (!std::isfinite(results.at("loss").get(0))) continue;
        ++finite;
        EXPECT_TRUE(has_finite_gradients(results))
            << name << " is " << value << " under " << name_of(objective.loss_type) << " and "
            << name_of(objective.kl_estimator);
      }
    }
  }
  EXPECT_GT(finite, 100);
}

TEST_P(NotFinite, AnInfinityThatAClampStopsActsAsALargeNumber) {
  Case source = plain_case();
  source.objective = {.delta = 3, .beta = 0.1, .kl_estimator = KlEstimator::kK3Clamped};
  for (const char* name : {"old_logprobs", "ref_logprobs"}) {
    for (const double sign : {-1.0, 1.0}) {
      Arrays expected = reference::loss(spoiled(source, name, sign * 100));
      std::erase_if(expected, [](const auto& item) {
        return item.first != "loss" && !item.first.starts_with("grad_");
      });
      expect_close(run_loss(spoiled(source, name, sign * kInf)), expected, source.rows().dtype);
    }
  }
  // This one's gradient is not clamped.
  source.objective.kl_estimator = KlEstimator::kK3ClampedPlus;
  EXPECT_TRUE(std::isnan(loss_of(spoiled(source, "ref_logprobs", -kInf))));
}

TEST_P(NotFinite, AnInfiniteGradientOverASupportShowsInTheLoss) {
  Case source = plain_case();
  reference::add_id_lists(source, "support", 12, false, 1);
  source.objective = {.beta = 0.1, .kl_estimator = KlEstimator::kK3ClampedPlus};
  EXPECT_TRUE(std::isfinite(loss_of(source)));
  EXPECT_TRUE(std::isnan(loss_of(spoiled(source, "ref_logprobs", -kInf))));
}

TEST_P(NotFinite, ATokenThatTheSamplerCouldNotScoreCountsAsNoDrift) {
  Case source = random_case(fitted({.sequences = 2, .masked = 0, .zero_advantages = 0}), 4);
  source.inputs.erase("old_logprobs");
  source.inputs["sampling_logprobs"] = run_loss(source).at("logprobs");
  Array& sampling = source.inputs.at("sampling_logprobs");
  for (int64_t i = 0; i < 7; ++i) sampling.set(i, sampling.get(i) + 1);
  sampling.set(3, NAN);
  sampling.set(10, NAN);
  source.inputs.at("advantages").set(0, -1);
  source.inputs.at("advantages").set(1, -0.5);
  // The first sequence's mean drift is 6/7.
  source.objective.off_policy_mask_threshold = 0.85;
  EXPECT_NEAR(loss_of(source), 0.25, 1e-6);
  check_loss(source);
  source.objective.off_policy_mask_threshold = 0.86;
  EXPECT_NEAR(loss_of(source), 0.75, 1e-6);

  // Infinities of both signs have no mean to compare.
  sampling.set(3, kInf);
  sampling.set(4, -kInf);
  EXPECT_TRUE(std::isnan(loss_of(source)));
}

TEST_P(NotFinite, AnInfiniteSlopeOfAConstantIsNoGradient) {
  Case source = plain_case();
  source.objective.surrogate =
      UserSurrogate{"return sqrt(max(ratio - 1, 0)) - ratio * pow(max(advantage, 0), 0.5F);"};
  const Arrays results = run_loss(source);
  source.objective.surrogate = UserSurrogate{
      "return (ratio > 1 ? sqrt(ratio - 1) : 0) - (advantage > 0 ? ratio * sqrt(advantage) : 0);"};
  expect_close(results, run_loss(source), source.rows().dtype);

  // On policy every ratio is 1, where the slope really is infinite.
  source.objective.surrogate = UserSurrogate{"return sqrt(ratio - 1);"};
  source.inputs.erase("old_logprobs");
  EXPECT_TRUE(std::isnan(loss_of(source)));
}

TEST_P(NotFinite, ANanPicksNoBranchOfASurrogate) {
  Case source = plain_case();
  reference::add_per_token(source, "surrogate_input", -1, 1, 5);
  source.objective.surrogate = UserSurrogate{
      "if (advantage > 0 || ratio > 1 || ref_logprob > -1 || surrogate_input > 0) return logprob;\n"
      "return 0;"};
  EXPECT_TRUE(std::isfinite(loss_of(source)));
  for (const char* name : {"advantages", "old_logprobs", "ref_logprobs", "surrogate_input"})
    EXPECT_TRUE(std::isnan(loss_of(spoiled(source, name, NAN)))) << name;

  source.objective.surrogate = UserSurrogate{"return max(0, min(1, log(logprob)));"};
  EXPECT_TRUE(std::isnan(loss_of(source)));
}

// The objective is the same code on every route, and only the fused one sums its rows otherwise.
INSTANTIATE_TEST_SUITE_P(, NotFinite,
                         ::testing::Values(Venue{DeviceKind::kCpu, Route::kDirect},
                                           Venue{DeviceKind::kCuda, Route::kDirect},
                                           Venue{DeviceKind::kCuda, Route::kFused}),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace grpojit::test
