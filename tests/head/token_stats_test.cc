// The extra statistics, and a temperature for each token.

#include <cmath>
#include <limits>

#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

using TokenStatistics = VenueTest;

TEST_P(TokenStatistics, EachMatchesFloat64AloneAndTogether) {
  for (const bool capped : {false, true}) {
    CaseShape shape = tiled();
    shape.bias = capped;
    shape.transform = {.temperature = 0.7,
                       .logit_softcap = capped ? std::optional(30.0) : std::nullopt};
    Case source = random_case(shape, 1);
    source.extra_statistics = true;
    check_logprobs(source);
    if (capped) continue;
    const Arrays expected = reference::logprobs(source);
    const std::pair<const char*, Tensor TokenStats::*> members[] = {
        {"log_sum_sq_probs", &TokenStats::log_sum_sq_probs},
        {"mean_logits", &TokenStats::mean_logits},
        {"is_top1", &TokenStats::is_top1}};
    for (const auto& [name, member] : members) {
      Stage stage(device());
      StagedCase staged(source, stage);
      const auto run_alone = [&](auto args) {
        const TokenStats all = std::exchange(args.stats, {});
        args.stats.*member = all.*member;
        must(plan_and_run(shared_engine(), args, is_linear() ? squeezed(args, 0.3) : options(),
                          stage));
      };
      is_linear() ? run_alone(staged.linear_logprobs()) : run_alone(staged.logprobs());
      expect_close(must(collect_results(stage)), {{name, expected.at(name)}}, shape.dtype);
    }
  }
}

TEST_P(TokenStatistics, ATieForTheTopGoesToTheLowerId) {
  Case source = random_case(
      fitted({.sequences = 1, .positions = 5, .vocab = 700, .bias = true, .masked = 0}), 2);
  const std::vector<int64_t> tied{258, 263, 500, 699};
  if (is_linear())
    source.inputs.at("weight") = Array(source.rows().dtype, source.inputs.at("weight").shape);
  Array& logits = source.inputs.at(is_linear() ? "bias" : "logits");
  for (int64_t i = 0; i < logits.size(); ++i)
    logits.set(i, std::ranges::count(tied, i % 700) != 0 ? 0 : -3);
  for (int64_t i = 0; i < 5; ++i)
    source.inputs.at("token_ids").set(i, i < 4 ? static_cast<double>(tied[i]) : 3);
  source.extra_statistics = true;
  const Array top = run_logprobs(source).at("is_top1");
  for (int64_t i = 0; i < 5; ++i) EXPECT_EQ(top.get(i), i == 0 ? 1 : 0) << i;
}

TEST_P(TokenStatistics, ImpossibleAndImprobableLogitsLeaveThemRight) {
  for (const double shift : {-std::numeric_limits<double>::infinity(), -300.0}) {
    Case source = random_case(fitted({.vocab = 600, .bias = true}), 3);
    Array& logits = source.inputs.at(is_linear() ? "bias" : "logits");
    for (int64_t i = 7; i < logits.size(); i += 600) logits.set(i, shift);
    Array& ids = source.inputs.at("token_ids");
    for (int64_t i = 0; i < ids.size(); ++i) ids.set(i, std::isinf(shift) ? 8 : 7);
    source.extra_statistics = true;
    check_logprobs(source);
  }
}

TEST_P(TokenStatistics, ATemperatureMayBeGivenForEachTokenOrSequence) {
  for (const bool packed : {false, true}) {
    for (const bool by_sequence : {false, true}) {
      SCOPED_TRACE(
          concat(packed ? "packed" : "padded", by_sequence ? " by sequence" : " by token"));
      CaseShape shape = tiled();
      shape.packed = packed;
      shape.dtype = packed ? dtypes().back() : shape.dtype;
      // The tensor replaces the setting.
      shape.transform = {.temperature = 5,
                         .logit_softcap = by_sequence ? std::optional(30.0) : std::nullopt};
      Case source = random_case(shape, 4);
      reference::add_per_token(source, "temperature", 0.6, 1.5, 4);
      if (by_sequence) {
        Array& temperature = source.inputs["temperature"] =
            Array(DType::kBFloat16, {shape.sequences});
        for (int64_t i = 0; i < shape.sequences; ++i)
          temperature.set(i, 0.6 + 0.2 * static_cast<double>(i));
      }
      reference::draw_rollout_logprobs(source, 4);
      source.objective.entropy_coef = packed ? 0.05 : 0;
      check_loss(source);
      reference::add_per_token(source, "grad_logprobs", -1, 1, 4);
      source.extra_statistics = packed;
      if (!packed) reference::add_id_lists(source, "support", 6, false, 4);
      check_logprobs(source);
    }
  }
}

TEST_P(TokenStatistics, ABadTemperatureIsReportedUnlessItIsMasked) {
  for (const double bad : {0.0, -1.0, double{NAN}, 1e5}) {
    Case source = random_case(fitted({}), 5);
    reference::add_per_token(source, "temperature", 0.6, 1.5, 5);
    for (const int token : {3, 11}) {
      source.inputs.at("mask").set(token, token == 11 ? 1 : 0);
      source.inputs.at("temperature").set(token, bad);
    }
    source.extra_statistics = true;
    Stage stage(device());
    EXPECT_THAT(message_of(run_case_logprobs(shared_engine(), source, options(), stage).status()),
                HasSubstr("temperature is not a number from 1e-4 to 1e4 at the live position 11 "));
    const Arrays results = must(stage.download());
    for (const char* name : {"logprobs", "mean_logits"}) {
      EXPECT_TRUE(std::isnan(results.at(name).get(11))) << name;
      EXPECT_EQ(results.at(name).get(3), 0) << name;
    }
  }
}

GRPOJIT_TEST_ON(TokenStatistics, all_venues());

}  // namespace
}  // namespace grpojit::test
