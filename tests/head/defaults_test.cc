// A name alone gives the published algorithm, and a call that lacks something asks for it.

#include <cmath>

#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

class Defaults : public VenueTest {
 protected:
  static Case with(const Objective& objective) {
    Case source = random_case({.sequences = 6, .positions = 9, .zero_advantages = 0}, 1);
    source.objective = objective;
    return source;
  }

  static std::string refusal_of(const Case& source) {
    Stage stage(device());
    return message_of(run_case(shared_engine(), source, options(), stage).status());
  }

  // The same batch with only these sequences live.
  static Case part_of(Case source, int first, int end) {
    Array& mask = source.inputs.at("mask");
    for (int64_t i = 0; i < mask.size(); ++i) {
      if (i / 9 < first || i / 9 >= end) mask.set(i, 0);
    }
    return source;
  }
};

TEST_P(Defaults, ANameStandsForItsPapersSettings) {
  using enum LossType;
  constexpr auto kSequence = ImportanceSamplingLevel::kSequence;
  for (const auto& [name, spelt_out] : std::vector<std::pair<LossType, Objective>>{
           {kGspo,
            {.loss_type = kGrpo,
             .importance_sampling_level = kSequence,
             .epsilon_low = 3e-4,
             .epsilon_high = 4e-4}},
           {kGmpo, {.loss_type = kGeoMean, .epsilon_low = 0.4, .epsilon_high = 0.4}},
           {kPpo,
            {.aggregation = Aggregation::kTokenMean, .epsilon_low = 0.2, .epsilon_high = 0.2}},
           {kLuspo,
            {.aggregation = Aggregation::kSequenceSum, .importance_sampling_level = kSequence}},
           {kCispo, {.loss_type = kCispo, .epsilon_high = 5}}}) {
    SCOPED_TRACE(name_of(name));
    expect_same_bits(run_loss(with({.loss_type = name})), run_loss(with(spelt_out)));
  }
}

TEST_P(Defaults, OnPolicyCispoIsThePolicyGradient) {
  Case source = with({.loss_type = LossType::kCispo});
  source.inputs.erase("old_logprobs");
  const Array gradient = run_loss(source).at("grad_logits");
  source.objective.loss_type = LossType::kReinforce;
  EXPECT_EQ(gradient, run_loss(source).at("grad_logits"));
  EXPECT_THAT(refusal_of(with({.loss_type = LossType::kCispo, .epsilon_high = 0.28})),
              HasSubstr("pass 1.28"));
}

TEST_P(Defaults, ACorrectionAndItsBoundsNeedEachOther) {
  for (const auto& [objective, wanted] : std::vector<std::pair<Objective, std::string>>{
           {{.sampler_correction = SamplerCorrection::kTruncate}, "needs sampler_ratio_max"},
           {{.sampler_correction = SamplerCorrection::kMask}, "needs sampler_ratio_max"},
           {{.sampler_ratio_max = 2}, "without a sampler_correction"}}) {
    Case source = with(objective);
    source.inputs["sampling_logprobs"] = source.inputs.at("ref_logprobs");
    EXPECT_THAT(refusal_of(source), HasSubstr(wanted));
  }
}

TEST_P(Defaults, PartsOfABatchAddUpOrAskForTheCountThatTheyLack) {
  double live = 0;
  const Array mask = with({}).inputs.at("mask");
  for (int64_t i = 0; i < mask.size(); ++i) live += mask.get(i) != 0 ? 1 : 0;
  for (size_t type = 0; type < names_of(LossType{}).size(); ++type) {
    // This one is a mean over each micro-batch by definition.
    if (static_cast<LossType>(type) == LossType::kBnpo) continue;
    Case source = with({.loss_type = static_cast<LossType>(type),
                        .beta = 0.1,
                        .entropy_coef = 0.1,
                        .max_completion_length = 9});
    SCOPED_TRACE(name_of(source.objective.loss_type));
    const double whole = run_loss(source).at("loss").get(0);
    source.objective.num_sequences = 6.0;
    EXPECT_THAT(refusal_of(source), HasSubstr("the whole batch's num_items_in_batch"));
    source.objective.num_items_in_batch = live;
    const auto loss_of = [&](int first, int end) {
      return run_loss(part_of(source, first, end)).at("loss").get(0);
    };
    EXPECT_NEAR(loss_of(0, 2) + loss_of(2, 6), whole, 1e-5);
    source.objective.num_sequences.reset();
    if (info_of(source.objective.loss_type).aggregation != Aggregation::kTokenMean) {
      EXPECT_THAT(refusal_of(source), HasSubstr("the whole batch's num_sequences"));
    }
  }
  EXPECT_THAT(refusal_of(with({.world_size = 2})), HasSubstr("num_items_in_batch"));
}

// The objective is the same code on every route.
GRPOJIT_TEST_ON(Defaults, (std::vector<Venue>{{DeviceKind::kCpu, Route::kDirect}}));

}  // namespace
}  // namespace grpojit::test
