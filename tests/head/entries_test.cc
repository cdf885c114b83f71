// Supports and score ids, on every route.

#include <cmath>

#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

using reference::add_id_lists;

class Entries : public VenueTest {
 protected:
  static bool is_sparse() { return GetParam().route == Route::kSparse; }

  static Case supported(const CaseShape& shape, unsigned seed, int64_t width = 12,
                        bool flat = false) {
    Case source = random_case(shape, seed);
    add_id_lists(source, "support", width, flat, seed);
    reference::draw_rollout_logprobs(source, seed);
    return source;
  }

  static CaseShape biased() {
    CaseShape shape = tiled();
    shape.bias = true;
    shape.positions = std::min<int64_t>(shape.positions, 50);
    return shape;
  }

  static std::string fault_of(const Case& source, Arrays& results) {
    Stage stage(device());
    const std::string fault =
        message_of(run_case_logprobs(shared_engine(), source, options(), stage).status());
    results = must(stage.download());
    return fault;
  }
};

TEST_P(Entries, ALossOverSupportsMatchesFloat64) {
  for (const DType dtype : dtypes()) {
    for (const bool flat : {false, true}) {
      SCOPED_TRACE(concat(name_of(dtype), flat ? " flat" : " padded"));
      CaseShape shape = biased();
      shape.dtype = dtype;
      shape.packed = flat;
      shape.transform.temperature = 0.8;
      Case source = supported(shape, 1, 12, flat);
      source.objective.beta = 0.1;
      check_loss(source, flat ? squeezed(source, 0.2) : options());
    }
  }
}

TEST_P(Entries, ACutSupportStandsForTheWholeVocabulary) {
  for (const EntropyOver over : {EntropyOver::kSupport, EntropyOver::kVocabulary}) {
    for (const DType dtype : dtypes()) {
      SCOPED_TRACE(concat(name_of(dtype), ", entropy over the ", name_of(over)));
      CaseShape shape = biased();
      shape.dtype = dtype;
      shape.transform.entropy_over = over;
      Case source = supported(shape, 17);
      reference::cut_supports(source, 3);
      reference::draw_rollout_logprobs(source, 17);
      if (over == EntropyOver::kSupport) source.objective.entropy_coef = 0.1;
      check_loss(source);
      check_loss(source, squeezed(source, 0.05));
      add_id_lists(source, "score", 9, false, 5);
      reference::add_score_upstream(source, 7);
      reference::add_per_token(source, "grad_logprobs", -1, 1, 4);
      check_logprobs(source);
    }
  }
}

TEST_P(Entries, ASequenceLevelLossSeesTheSupportsLogprobs) {
  Case source = supported(biased(), 2);
  source.objective.importance_sampling_level = ImportanceSamplingLevel::kSequence;
  check_loss(source, squeezed(source, 0.6));
  source.objective = {.top_entropy_quantile = 0.4};
  check_loss(source);
}

TEST_P(Entries, TheEntropyMayBeOverEitherSet) {
  for (const EntropyOver over : {EntropyOver::kSupport, EntropyOver::kVocabulary}) {
    CaseShape shape = biased();
    shape.transform = {.logit_softcap = 20, .entropy_over = over};
    Case source = supported(shape, 3);
    source.objective.entropy_coef = 0.1;
    if (is_sparse() && over == EntropyOver::kVocabulary) {
      Stage stage(device());
      EXPECT_THAT(message_of(run_case(shared_engine(), source, options(), stage).status()),
                  HasSubstr("the entropy over the whole vocabulary has a gradient"));
      check_loss(source, {.device = options().device});
      continue;
    }
    check_loss(source);
    reference::add_per_token(source, "grad_entropy", -1, 1, 3);
    check_logprobs(source);
  }
}

TEST_P(Entries, ScoreIdsHaveLogprobsAndGradients) {
  for (const bool support : {true, false}) {
    if (is_sparse() && !support) continue;
    for (const bool flat : {false, true}) {
      SCOPED_TRACE(concat(support ? "support " : "whole ", flat ? "flat" : "padded"));
      CaseShape shape = biased();
      if (flat) shape.transform.logit_softcap = 30;
      Case source = support ? supported(shape, 4) : random_case(shape, 4);
      add_id_lists(source, "score", 9, flat, 5);
      reference::add_score_upstream(source, 7);
      check_logprobs(source);
      reference::add_per_token(source, "grad_logprobs", -1, 1, 4);
      if (!is_sparse()) reference::add_per_token(source, "grad_entropy", -1, 1, 5);
      check_logprobs(source);
    }
  }
}

TEST_P(Entries, ScoreGradientsThatCancelLeaveOnlyTheirColumns) {
  if (is_sparse()) GTEST_SKIP() << "without a support there is no sparse route";
  for (const DType dtype : dtypes()) {
    CaseShape shape = biased();
    shape.dtype = dtype;
    Case source = random_case(shape, 6);
    std::vector<int64_t> pairs = source.inputs.at("token_ids").shape;
    pairs.push_back(2);
    Array& ids = source.inputs["score_ids"] = Array(DType::kInt32, pairs);
    Array& upstream = source.inputs["grad_score_logprobs"] = Array(DType::kFloat32, pairs);
    for (int64_t i = 0; i < ids.size(); ++i) {
      ids.set(i, static_cast<double>(i * 37 % shape.vocab));
      upstream.set(i, i % 2 == 0 ? 0.25 : -0.25);
    }
    check_logprobs(source);
  }
}

TEST_P(Entries, ARowsLogprobHasTheSameBitsInAnyOrderAndPadding) {
  const Case source = supported(biased(), 7, 40);
  const Arrays expected{{"logprobs", run_logprobs(source).at("logprobs")}};
  const Array& ids = source.inputs.at("support_ids");
  const int64_t tokens = ids.size() / 40;
  Case other = source;
  Array& flat = other.inputs["support_ids"] = Array(DType::kInt32, {tokens * 81 + 5});
  Array& offsets = other.inputs["support_offsets"] = Array(DType::kInt64, {tokens + 1});
  for (int64_t token = 0; token < tokens; ++token) {
    for (int64_t k = 0; k < 80; ++k)
      flat.set(token * 81 + k, ids.get(token * 40 + (79 - k) * 7 % 40));
    flat.set(token * 81 + 80, source.inputs.at("token_ids").get(token));
    offsets.set(token + 1, static_cast<double>((token + 1) * 81));
  }
  add_id_lists(other, "score", 20, false, 8);
  expect_same_bits(run_logprobs(other), expected);
  expect_same_bits(run_loss(source), expected);
}

TEST_P(Entries, AnEmptySupportGivesZero) {
  for (const int64_t width : {0, 3}) {
    Case source = random_case(fitted({.bias = true}), 9);
    Array& ids = source.inputs["support_ids"] = Array(DType::kInt64, {3, 7, width});
    for (int64_t i = 0; i < ids.size(); ++i) ids.set(i, i % 2 == 0 ? -1 : -100);
    source.transform.entropy_over = EntropyOver::kSupport;
    reference::add_per_token(source, "grad_logprobs", -1, 1, 9);
    for (const auto& [name, array] : run_logprobs(source)) {
      for (int64_t i = 0; i < array.size(); ++i) ASSERT_EQ(array.get(i), 0) << name;
    }
  }
}

TEST_P(Entries, ASupportMayHoldThousandsOfIds) {
  Case source =
      supported(fitted({.sequences = 2, .positions = 6, .hidden = 1104, .vocab = 4500}), 10, 5000);
  check_loss(source);
  expect_same_bits(run_loss(source), run_loss(source));
}

TEST_P(Entries, OneIdMayBeInEverySupport) {
  const Case source = supported(
      fitted({.sequences = 3, .positions = 333, .hidden = 23, .vocab = 9, .bias = true}), 11, 5);
  check_loss(source, options(), [](const std::string& name) {
    return name == "weight" && is_wgmma() ? tools::Layout{} : tools::Layout{1, 1, 1};
  });
  expect_same_bits(run_loss(source), run_loss(source));
}

TEST_P(Entries, AConfidentTokenKeepsItsGradient) {
  Case source =
      random_case(fitted({.sequences = 2, .positions = 24, .hidden = 256, .vocab = 211}), 12);
  reference::make_confident(source);
  source.transform.entropy_over = EntropyOver::kSupport;
  // All but every seventh id.
  Array& ids = source.inputs["support_ids"] = Array(DType::kInt32, {2, 24, 211});
  for (int64_t i = 0; i < ids.size(); ++i)
    ids.set(i, static_cast<double>(i % 7 == 0 ? -1 : i % 211));
  check_logprobs(source);
}

TEST_P(Entries, NothingLiveGivesZeros) {
  for (const CaseShape& shape : {CaseShape{.bias = true, .masked = 2}, CaseShape{.positions = 0}}) {
    for (const bool flat : {false, true}) {
      Case source = supported(fitted(shape), 13, 4, flat);
      add_id_lists(source, "score", 3, flat, 13);
      reference::add_score_upstream(source, 7);
      for (const auto& [name, array] : run_logprobs(source)) {
        for (int64_t i = 0; i < array.size(); ++i) ASSERT_EQ(array.get(i), 0) << name;
      }
    }
  }
}

TEST_P(Entries, AnIdPastTheVocabularyIsReportedAndNeverRead) {
  Case source = supported(fitted({.masked = 0}), 14, 4);
  add_id_lists(source, "score", 4, false, 14);
  Arrays results;
  source.inputs.at("score_ids").set(4 * 9 + 1, 0x1p40);
  EXPECT_THAT(fault_of(source, results),
              HasSubstr("score_ids holds an id of V or more at the live position 9 "));
  EXPECT_TRUE(std::isnan(results.at("score_logprobs").get(4 * 9 + 1)));
  for (const int token : {19, 17}) source.inputs.at("support_ids").set(4 * token, 53);
  EXPECT_THAT(fault_of(source, results),
              HasSubstr("support_ids holds an id of V or more at the live position 17 "));
  EXPECT_TRUE(std::isnan(results.at("logprobs").get(17)));
  EXPECT_LE(results.at("logprobs").get(18), 0);
  Stage stage(device());
  EXPECT_FALSE(run_case(shared_engine(), source, options(), stage).ok());
  EXPECT_TRUE(std::isnan(must(stage.download()).at("loss").get(0)));
}

TEST_P(Entries, OffsetsThatDoNotRiseAreReported) {
  for (const std::string list : {"support", "score"}) {
    for (const auto& [entry, value] : {std::pair(0, 1.0), std::pair(5, -3.0), std::pair(21, 1e9)}) {
      Case source = supported(fitted({.masked = 0}), 15, 6, true);
      add_id_lists(source, "score", 6, true, 16);
      reference::add_score_upstream(source, 7);
      source.inputs.at(list + "_offsets").set(entry, value);
      Arrays results;
      EXPECT_THAT(fault_of(source, results),
                  HasSubstr(concat(list, "_offsets must rise from 0 to at most the number of ",
                                   list, "_ids, and entry ", entry)));
      EXPECT_TRUE(std::isnan(results.at("logprobs").get(3)));
      EXPECT_TRUE(std::isnan(results.at("score_logprobs").get(0)));
    }
  }
}

std::vector<Venue> venues_with_supports() {
  std::vector<Venue> venues = all_venues();
  venues.push_back({DeviceKind::kCpu, Route::kSparse});
  venues.push_back({DeviceKind::kCuda, Route::kSparse});
  return venues;
}

GRPOJIT_TEST_ON(Entries, venues_with_supports());

using Sparse = VenueTest;

TEST_P(Sparse, IsTheDefaultAndMultipliesOnlyForTheWholeVocabularysEntropy) {
  Case source = random_case(tiled(), 1);
  add_id_lists(source, "support", 8, false, 1);
  const auto plan_of = [&] {
    Stage stage(device());
    return must(run_case(shared_engine(), source, {.device = options().device}, stage)).plan;
  };
  EXPECT_THAT(plan_of(), HasSubstr("sparse route, with one dense GEMM"));
  source.transform.entropy_over = EntropyOver::kSupport;
  EXPECT_EQ(plan_of(), "sparse route, with no dense GEMM but for supports that were cut");
}

TEST_P(Sparse, OnlyTheWideRowsOfAWideSupportTakeTheGemms) {
  constexpr int64_t kWidth = 900;
  for (const EntropyOver over : {EntropyOver::kSupport, EntropyOver::kVocabulary}) {
    CaseShape shape = tiled();
    shape.bias = true;
    shape.vocab = 2003;
    shape.positions = 100;
    shape.masked = 0.1;
    shape.transform.entropy_over = over;
    Case source = random_case(shape, 3);
    add_id_lists(source, "support", kWidth, false, 3);
    Array& ids = source.inputs.at("support_ids");
    for (int64_t i = 0; i < ids.size(); ++i) {
      const bool is_padding = i / kWidth % 2 == 0 && i % kWidth >= 10;
      ids.set(i, static_cast<double>(is_padding ? -1 : i * 7 % shape.vocab));
    }
    reference::cut_supports(source, 5);
    reference::draw_rollout_logprobs(source, 3);
    const Array by_dots = run_loss(source).at("logprobs");
    Stage planned(device());
    const size_t roomy = must(shared_engine().plan(StagedCase(source, planned).linear_grpo_loss(),
                                                   {.device = options().device}, device()))
                             .workspace_bytes();
    const auto logit_bytes = static_cast<size_t>(by_dots.size() * shape.vocab * 4);
    for (const size_t limit : {2 * roomy, roomy - logit_bytes / 8}) {
      Stage stage(device());
      const tools::CaseRun run = must(run_case(
          shared_engine(), source, {.device = options().device, .workspace_limit = limit}, stage));
      EXPECT_THAT(run.plan, ::testing::ContainsRegex("^portable.*for the supports of more than"));
      expect_close(run.results, reference::loss(source), shape.dtype);
      for (int64_t token = 2; token < by_dots.size(); token += 10)
        EXPECT_EQ(run.results.at("logprobs").get(token), by_dots.get(token));
    }
  }
}

TEST_P(Sparse, GradientsAddIntoFp32Buffers) {
  CaseShape shape = tiled();
  shape.bias = true;
  Case source = random_case(shape, 2);
  add_id_lists(source, "support", 8, false, 2);
  reference::draw_rollout_logprobs(source, 2);
  const Arrays expected = reference::loss(source);
  Stage stage(device());
  LinearGrpoLossArgs args = StagedCase(source, stage).linear_grpo_loss();
  args.gradients = {
      .grad_weight = stage.output("grad_weight", DType::kFloat32, expected.at("grad_weight").shape),
      .grad_bias = stage.output("grad_bias", DType::kFloat32, {shape.vocab})};
  for (const double scale : {-1.0, 2.0}) {
    args.objective.loss_scale = scale;
    must(plan_and_run(shared_engine(), args, options(), stage));
    args.gradients.accumulate = true;
  }
  // Nothing on this route is rounded to 16 bits.
  expect_close(
      must(collect_results(stage)),
      {{"grad_weight", expected.at("grad_weight")}, {"grad_bias", expected.at("grad_bias")}},
      DType::kFloat32);
}

GRPOJIT_TEST_ON(Sparse, (std::vector<Venue>{{DeviceKind::kCpu, Route::kSparse},
                                            {DeviceKind::kCuda, Route::kSparse}}));

}  // namespace
}  // namespace grpojit::test
