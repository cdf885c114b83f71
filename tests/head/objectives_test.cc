// Every objective, against the reference's finite differences, and the user's own.

#include <cmath>

#include "cache/files.h"
#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

using Settings = std::vector<std::pair<std::string, std::string>>;

// Walks the library's own lists, so a new objective is tested without being named here.
std::vector<Settings> every_objective() {
  std::vector<Settings> all;
  const auto each = [&](const char* name, Names values, const Settings& rest) {
    for (const std::string_view value : values) all.emplace_back(rest).emplace_back(name, value);
  };
  each("loss_type", names_of(LossType{}),
       {{"max_completion_length", "200"}, {"epsilon_high", "1.2"}, {"entropy_coef", "0.01"}});
  each("loss_type", names_of(LossType{}),
       {{"max_completion_length", "200"},
        {"importance_sampling_level", "sequence"},
        {"beta", "0.1"},
        {"use_bias_correction_kl", "1"}});
  each("aggregation", names_of(Aggregation{}),
       {{"max_completion_length", "99"},
        {"num_sequences", "24"},
        {"num_items_in_batch", "900"},
        {"world_size", "3"}});
  for (const char* term : {"kl_aggregation", "entropy_aggregation"}) {
    each(term, names_of(Aggregation{}),
         {{"max_completion_length", "99"},
          {"num_sequences", "24"},
          {"num_items_in_batch", "900"},
          {"world_size", "3"},
          {"beta", "0.1"},
          {"entropy_coef", "0.05"}});
  }
  each("importance_sampling_level", names_of(ImportanceSamplingLevel{}),
       {{"epsilon_low", "0.02"}, {"epsilon_high", "0.02"}});
  each("kl_estimator", names_of(KlEstimator{}), {{"beta", "0.3"}});
  all.push_back({{"log_ratio_min", "-0.1"}, {"log_ratio_max", "0.1"}});
  all.push_back({{"importance_sampling_level", "sequence"},
                 {"beta", "0.5"},
                 {"use_bias_correction_kl", "1"},
                 {"token_level_kl_correction", "1"}});
  all.push_back({{"delta", "1.5"}, {"loss_scale", "-3"}});
  all.push_back({{"loss_type", "cispo"}, {"cispo_floor", "0.8"}, {"epsilon_high", "1.28"}});
  all.push_back({{"off_policy_mask_threshold", "-0.01"}});
  all.push_back({{"top_entropy_quantile", "0.3"}, {"entropy_coef", "0.05"}, {"loss_type", "grpo"}});
  all.push_back({{"top_entropy_quantile", "0.7"},
                 {"off_policy_mask_threshold", "0"},
                 {"loss_type", "geo_mean"},
                 {"beta", "0.1"},
                 {"kl_estimator", "k3+"},
                 {"use_bias_correction_kl", "true"},
                 {"importance_sampling_level", "sequence_token"}});
  return all;
}

class Objectives : public VenueTest {
 protected:
  static void check_every_objective(const Case& base, size_t first, size_t step) {
    const std::vector<Settings> all = every_objective();
    for (size_t i = first; i < all.size(); i += step) {
      Case source = base;
      for (const auto& [name, value] : all[i]) ASSERT_OK(source.set(name, value));
      SCOPED_TRACE(::testing::PrintToString(all[i]));
      if (i % 2 == 0) reference::add_per_token(source, "importance_weights", 0.9, 1.1, i);
      if (i % 7 == 0) reference::add_per_token(source, "token_weights", 0, 0.01, i);
      check_loss(source, squeezed(source, 0.6));
    }
  }

  static Case with_surrogate(std::string source_text,
                             std::vector<SurrogateParameter> parameters = {}) {
    Case source = random_case(fitted({}), 4);
    source.objective.surrogate = UserSurrogate{std::move(source_text), std::move(parameters)};
    return source;
  }

  static absl::Status status_of(const Case& source) {
    Stage stage(device());
    return run_case(shared_engine(), source, options(), stage).status();
  }
};

TEST_P(Objectives, AgreeWithFiniteDifferences) {
  check_every_objective(random_case(tiled(), 1), 0, 1);
}

TEST_P(Objectives, AgreeWhenPackedInOtherDTypes) {
  CaseShape shape = tiled();
  shape.packed = true;
  shape.zero_advantages = 0;
  shape.sequences = 9;
  const std::vector<DType> types = dtypes();
  for (size_t i = 0; i < types.size(); ++i) {
    shape.dtype = types[i];
    check_every_objective(random_case(shape, 2), i, 3);
  }
}

TEST_P(Objectives, TheSamplersCorrectionAndItsMetricsMatchTheReference) {
  CaseShape shape = tiled();
  shape.zero_advantages = 0;
  for (const bool on_policy : {false, true}) {
    shape.packed = on_policy;
    Case source = random_case(shape, 7);
    if (on_policy) source.inputs.erase("old_logprobs");
    Array& sampling = source.inputs["sampling_logprobs"] = source.inputs.at("ref_logprobs");
    sampling.set(2, NAN);
    reference::add_per_token(source, "importance_weights", 0.9, 1.1, 7);
    for (size_t level = 0; level < names_of(SamplerLevel{}).size(); ++level) {
      for (const auto& [type, correction] : {std::pair{LossType::kDapo, SamplerCorrection::kNone},
                                             {LossType::kDapo, SamplerCorrection::kTruncate},
                                             {LossType::kDapo, SamplerCorrection::kMask},
                                             {LossType::kVespo, SamplerCorrection::kMask},
                                             {LossType::kGeoMean, SamplerCorrection::kTruncate}}) {
        SCOPED_TRACE(concat(name_of(type), " ", name_of(correction), " at level ", level));
        const bool geometric = static_cast<SamplerLevel>(level) == SamplerLevel::kGeometric;
        source.objective = {.loss_type = type,
                            .sampler_correction = correction,
                            .sampler_level = static_cast<SamplerLevel>(level)};
        if (correction != SamplerCorrection::kNone) {
          source.objective.sampler_ratio_min = geometric ? 0.99 : 0.72;
          source.objective.sampler_ratio_max = geometric ? 1.01 : 1.32;
        }
        const Arrays results = run_loss(source, squeezed(source, 0.6));
        // vespo amplifies the log-probs' rounding: see VespoConditioning.
        expect_close(results,
                     type == LossType::kVespo ? reference::loss_at(source, results.at("logprobs"))
                                              : reference::loss(source),
                     source.rows().dtype);
        EXPECT_EQ(results.at("sampler_cut_ratio").get(0) > 0,
                  correction != SamplerCorrection::kNone);
      }
    }
  }
}

TEST_P(Objectives, ATokenLevelCorrectionTakesTheKernelsOfNone) {
  Engine engine(runtime_options());
  Case source = random_case(fitted({}), 8);
  run_loss(source, options(), nullptr, engine);
  const Counters before = engine.counters();
  source.inputs["sampling_logprobs"] = source.inputs.at("ref_logprobs");
  source.objective = {.sampler_correction = SamplerCorrection::kMask, .sampler_ratio_max = 1.2};
  EXPECT_GT(run_loss(source, options(), nullptr, engine).at("sampler_cut_ratio").get(0), 0);
  EXPECT_EQ(engine.counters().compiles + engine.counters().disk_hits,
            before.compiles + before.disk_hits);
}

TEST_P(Objectives, SettingsThatDoNotFitTogetherAreNamed) {
  Case source = random_case(fitted({}), 9);
  const auto refusal = [&](const Objective& objective) {
    source.objective = objective;
    return message_of(status_of(source));
  };
  EXPECT_THAT(refusal({.sampler_correction = SamplerCorrection::kMask}),
              HasSubstr("sampler_correction is mask, so sampling_logprobs is needed"));
  EXPECT_THAT(refusal({.sampler_ratio_min = 2, .sampler_ratio_max = 1}),
              HasSubstr("sampler_ratio_min is 2, which is above sampler_ratio_max"));
  EXPECT_THAT(refusal({.kl_aggregation = Aggregation::kFixedLength}),
              HasSubstr("fixed_length needs max_completion_length"));
  EXPECT_THAT(refusal({.surrogate = UserSurrogate{"return surrogate_input;"}}),
              HasSubstr("so it needs that tensor"));
}

TEST_P(Objectives, EmptySequencesMayBeLeftOutOfTheCount) {
  Case source = random_case(fitted({.sequences = 4}), 10);
  for (int64_t i = 7; i < 14; ++i) source.inputs.at("mask").set(i, 0);
  source.objective.loss_type = LossType::kGrpo;
  const double counted = run_loss(source).at("loss").get(0);
  source.objective.count_empty_sequences = false;
  EXPECT_NEAR(run_loss(source).at("loss").get(0), counted * 4 / 3, 1e-6);
  check_loss(source);
}

TEST_P(Objectives, AZeroWeightNeedNotSilenceItsSequence) {
  Case source = random_case(fitted({.masked = 0}), 11);
  reference::add_per_token(source, "importance_weights", 0.9, 1.1, 11);
  source.inputs.at("importance_weights").set(3, 0);
  for (const bool spared : {false, true}) {
    for (const LossType type : {LossType::kVespo, LossType::kGeoMean}) {
      source.objective = {.loss_type = type,
                          .vespo_drop_zero_weights = spared,
                          .geo_mean_weight_epsilon = spared ? 1e-10 : 0};
      check_loss(source);
    }
  }
}

TEST_P(Objectives, AnOnPolicyRatioIsExactlyOne) {
  Case source = random_case(tiled(), 3);
  source.inputs.erase("old_logprobs");
  source.objective.epsilon_low = source.objective.epsilon_high = 0;
  const Arrays results = run_loss(source);
  EXPECT_EQ(results.at("clip_ratio").get(0), 0);
  source.objective.epsilon_low = source.objective.epsilon_high = 0.2;
  expect_close(results, reference::loss(source), source.rows().dtype);
}

TEST_P(Objectives, TheUsersDppoMatchesTheBuiltInOne) {
  const Case user =
      with_surrogate(must(cache::read_file(test_data("../examples/dppo.surrogate"), 4096)),
                     {{"epsilon_low", 0.05}, {"epsilon_high", 0.1}, {"delta", 1.3}});
  Case built_in = user;
  built_in.objective = {
      .loss_type = LossType::kDppo, .epsilon_low = 0.05, .epsilon_high = 0.1, .delta = 1.3};
  const Arrays results = run_loss(user);
  EXPECT_GT(results.at("clip_ratio").get(0), 0);
  expect_same_bits(results, run_loss(built_in));
}

TEST_P(Objectives, TheUsersSurrogateReadsTheSequenceAndTheReference) {
  const Case user = with_surrogate(
      "Dual r = exp(sequence_log_ratio), e = ref_logprob - logprob;\n"
      "return -min(r * advantage, clamp(r, 0.8, 1.2) * advantage) + weight * pow(abs(e), 2) / 2;",
      {{"weight", 0.3}});
  Case built_in = user;
  built_in.objective = {.importance_sampling_level = ImportanceSamplingLevel::kSequence,
                        .beta = 0.3,
                        .kl_estimator = KlEstimator::kK2};
  Arrays expected = reference::loss(built_in);
  std::erase_if(expected, [](const auto& item) {
    return item.first == "kl" || item.first.starts_with("clip");
  });
  expect_close(run_loss(user), expected, user.rows().dtype);
}

TEST_P(Objectives, TheUsersSurrogateReadsTheEntropyTheSamplerTheLengthAndItsOwnTensor) {
  Case user = with_surrogate(
      "const float weight = exp(old_logprob - sampling_logprob) * surrogate_input;\n"
      "return (-weight * advantage * logprob - 0.1F * entropy) / sequence_length;");
  user.inputs["sampling_logprobs"] = user.inputs.at("ref_logprobs");
  user.inputs.at("sampling_logprobs").set(1, NAN);
  reference::add_per_token(user, "surrogate_input", 0.5, 2, 4);
  Case built_in = user;
  user.objective.aggregation = Aggregation::kSequenceSum;
  built_in.inputs["importance_weights"] = user.inputs.at("surrogate_input");
  built_in.objective = {.loss_type = LossType::kReinforce,
                        .aggregation = Aggregation::kSequenceMean,
                        .entropy_coef = 0.1,
                        .entropy_aggregation = Aggregation::kSequenceMean,
                        .sampler_correction = SamplerCorrection::kTruncate};
  expect_close(run_loss(user), reference::loss(built_in), user.rows().dtype);
}

TEST_P(Objectives, ASurrogateMayUseThoseNamesForItsOwnValuesAndStartWithAByteOrderMark) {
  const Case user = with_surrogate(
      "\xEF\xBB\xBF/* Twice. */ const float TWO = 2;\r\n"
      "const float entropy = 2 * TWO, sequence_length = 8, sampling_logprob = -1;\r\n"
      "return entropy / sequence_length * sampling_logprob * surrogate_input * advantage * "
      "logprob;",
      {{"surrogate_input", 2}});
  Case built_in = user;
  built_in.objective = {.loss_type = LossType::kReinforce};
  expect_close(run_loss(user), reference::loss(built_in), user.rows().dtype);
}

TEST_P(Objectives, EachFunctionOfADualHasItsDerivative) {
  // Every line gives back the log-prob, so the whole is REINFORCE.
  const Case user = with_surrogate(
      "Dual x = logprob / 16;\n"
      "x = log(exp(x));\n"
      "x = expm1(log1p(x / 4)) * 4;\n"
      "x = 1 - sqrt(pow(1 - x, 2));\n"
      "x += tanh(x) - (2 * sigmoid(2 * x) - 1);\n"
      "x = max(x * exp(x), -9) / exp(x);\n"
      "return -advantage * x * 16;");
  Case built_in = user;
  built_in.objective = {.loss_type = LossType::kReinforce};
  expect_close(run_loss(user), reference::loss(built_in), user.rows().dtype);
}

TEST_P(Objectives, AMistakeInASurrogateNamesTheUsersLine) {
  const absl::Status status =
      status_of(with_surrogate("Dual x = logprob;\n\nreturn x * advantge;"));
  EXPECT_TRUE(absl::IsInvalidArgument(status));
  EXPECT_THAT(message_of(status), ::testing::ContainsRegex("surrogate[(:]3"));
  EXPECT_THAT(message_of(status), HasSubstr("advantge"));
  EXPECT_THAT(message_of(status_of(with_surrogate("logprob;"))), HasSubstr("returns nothing"));
  EXPECT_THAT(message_of(status_of(with_surrogate("return 0;", {{"a b", 1}}))),
              HasSubstr("'a b' is not a C++ identifier"));
}

TEST_P(Objectives, SettingsOnTheDeviceActLikeThoseOnTheHost) {
  Case source = random_case(fitted({}), 6);
  source.objective = {.aggregation = Aggregation::kSequenceMean,
                      .entropy_coef = 0.1,
                      .loss_scale = 0.25,
                      .num_items_in_batch = 40.0,
                      .num_sequences = 12.0};
  const Arrays expected = run_loss(source);
  Stage stage(device());
  const auto on_device = [&](const char* name, DType dtype, double value) {
    Array array(dtype, {1});
    array.set(0, value);
    return stage.input(name, array);
  };
  source.objective.loss_scale = on_device("scale", DType::kFloat32, 0.25);
  source.objective.num_items_in_batch = on_device("items", DType::kInt64, 40);
  source.objective.num_sequences = on_device("sequences", DType::kInt32, 12);
  expect_same_bits(must(run_case(shared_engine(), source, options(), stage)).results, expected);
}

GRPOJIT_TEST_ON(Objectives, all_venues());

// Tensor cores truncate, so their log-probs' errors lean one way, and vespo sums them over a
// sequence. In float64 alone, a fortieth of their tolerance takes its loss past its own.
TEST(VespoConditioning, ACommonErrorInTheLogprobsIsAmplified) {
  Case source = random_case({.sequences = 6,
                             .positions = 131,
                             .hidden = 264,
                             .vocab = 811,
                             .dtype = DType::kBFloat16,
                             .zero_advantages = 0},
                            7);
  Array& sampling = source.inputs["sampling_logprobs"] = source.inputs.at("ref_logprobs");
  sampling.set(2, NAN);
  reference::add_per_token(source, "importance_weights", 0.9, 1.1, 7);
  for (const LossType type : {LossType::kDapo, LossType::kVespo}) {
    source.objective = {.loss_type = type,
                        .sampler_correction = SamplerCorrection::kMask,
                        .sampler_level = SamplerLevel::kGeometric,
                        .sampler_ratio_min = 0.99,
                        .sampler_ratio_max = 1.01};
    const Arrays exact = reference::loss(source);
    Array shifted = exact.at("logprobs");
    for (int64_t i = 0; i < shifted.size(); ++i) shifted.set(i, shifted.get(i) + 5e-6);
    const tools::Comparison loss = tools::compare(
        reference::loss_at(source, shifted), {{"loss", exact.at("loss")}}, DType::kBFloat16)[0];
    RecordProperty(std::string(name_of(type)), loss.text());
    EXPECT_EQ(loss.passed(), type == LossType::kDapo) << loss.text();
  }
}

}  // namespace
}  // namespace grpojit::test
