// Inputs on which kernels like these have gone wrong.

#include <cmath>
#include <limits>

#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

class Numbers : public VenueTest {
 protected:
  // Adds `shift(column)` to every row of logits, through the bias of a head.
  template <typename Shift>
  static void shift_logits(Case& source, Shift shift) {
    Array& array = source.inputs.at(is_linear() ? "bias" : "logits");
    for (int64_t i = 0; i < array.size(); ++i)
      array.set(i, array.get(i) + shift(i % array.shape.back()));
  }

  static void set_ids(Case& source, int64_t modulus) {
    Array& ids = source.inputs.at("token_ids");
    for (int64_t i = 0; i < ids.size(); ++i) ids.set(i, static_cast<double>(i % modulus));
  }

  // Runs a case whose status word reports a fault.
  static Arrays run_faulty(const Case& source, const std::string& fault) {
    Stage stage(device());
    EXPECT_THAT(message_of(run_case(shared_engine(), source, options(), stage).status()),
                HasSubstr(fault));
    Arrays results = must(stage.download());
    EXPECT_TRUE(std::isnan(results.at("loss").get(0)));
    return results;
  }
};

TEST_P(Numbers, PaddingColumnsAddNothing) {
  for (const int64_t vocab : {50257, 129920}) {
    for (const std::optional<double> softcap : {std::optional<double>(), std::optional(30.0)}) {
      SCOPED_TRACE(concat(vocab, " capped at ", softcap.value_or(0)));
      Case source = random_case(fitted({.sequences = 2,
                                        .positions = 16,
                                        .hidden = 32,
                                        .vocab = vocab,
                                        .dtype = DType::kBFloat16,
                                        .bias = true,
                                        .transform = {.logit_softcap = softcap}}),
                                1);
      shift_logits(source, [](int64_t) { return -40.0; });
      reference::draw_rollout_logprobs(source, 1);
      const Arrays results = run_loss(source);
      expect_close(results, reference::loss(source), DType::kBFloat16);
      for (int64_t i = 0; i < 32; ++i) EXPECT_LE(results.at("logprobs").get(i), 0);
    }
  }
}

TEST_P(Numbers, ImpossibleLogitsLeaveEverythingFinite) {
  for (const double impossible : {-kInfinity, -1e10, -3e38}) {
    for (const int64_t possible : {1, 5}) {
      SCOPED_TRACE(concat(possible, " beside ", impossible));
      CaseShape shape = tiled();
      shape.bias = true;
      shape.positions = 4;
      Case source = random_case(shape, 2);
      shift_logits(source, [&](int64_t column) { return column < possible ? 0 : impossible; });
      set_ids(source, possible);
      reference::draw_rollout_logprobs(source, 2);
      source.objective.entropy_coef = 0.05;
      check_loss(source);
    }
  }
}

TEST_P(Numbers, ImprobableTokensKeepTheirGradient) {
  const std::vector<std::vector<double>> batches{{-30}, {-80}, {-500}, {0, -30, -80, -500, -19}};
  for (const std::vector<double>& shifts : batches) {
    for (const double entropy_coef : {0.0, 0.05}) {
      SCOPED_TRACE(concat(shifts.back(), " with entropy ", entropy_coef));
      CaseShape shape = tiled();
      shape.bias = true;
      shape.positions = std::min<int64_t>(shape.positions, 30);
      Case source = random_case(shape, 3);
      shift_logits(
          source, [&](int64_t column) { return column < std::ssize(shifts) ? shifts[column] : 0; });
      set_ids(source, std::ssize(shifts));
      reference::draw_rollout_logprobs(source, 3);
      source.objective.entropy_coef = entropy_coef;
      check_loss(source);
      reference::add_per_token(source, "grad_logprobs", -1, 1, 3);
      check_logprobs(source);
    }
  }
}

TEST_P(Numbers, ConfidentTokensKeepTheirRelativeAccuracy) {
  for (const DType dtype : dtypes()) {
    for (const LogitTransform& transform :
         {LogitTransform{}, LogitTransform{.temperature = 0.6, .logit_softcap = 30}}) {
      SCOPED_TRACE(concat(name_of(dtype), " at temperature ", transform.temperature));
      Case source = random_case(fitted({.sequences = 2,
                                        .positions = 24,
                                        .hidden = 256,
                                        .vocab = is_linear() ? 301 : 5003,
                                        .dtype = dtype,
                                        .masked = 0,
                                        .transform = transform}),
                                11);
      reference::make_confident(source);
      if (!transform.logit_softcap) source.inputs.erase("grad_entropy");
      const Arrays expected = reference::logprobs(source);
      const Arrays results = run_logprobs(source);
      expect_close(results, expected, dtype);
      double least_doubt = 1;
      for (int64_t i = 0; i < 48; ++i) {
        least_doubt = std::min(least_doubt, -expected.at("logprobs").get(i));
        for (const char* name : {"logprobs", "entropy"})
          EXPECT_NEAR(results.at(name).get(i) / expected.at(name).get(i), 1, 2e-4) << name;
      }
      EXPECT_LT(least_doubt, 1e-13);

      // A loss takes the one-pass kernels.
      source.inputs["advantages"] = source.inputs.extract("grad_logprobs").mapped();
      source.inputs.erase("grad_entropy");
      source.inputs.erase("old_logprobs");
      source.objective.loss_type = LossType::kReinforce;
      check_loss(source);
    }
  }
}

TEST_P(Numbers, GarbageUnderTheMaskChangesNoBit) {
  Case source = random_case(tiled(), 4);
  reference::add_per_token(source, "importance_weights", 0.5, 1.5, 4);
  source.objective.beta = 0.1;
  for (const auto level : {ImportanceSamplingLevel::kToken, ImportanceSamplingLevel::kSequence}) {
    source.objective.importance_sampling_level = level;
    const Arrays clean = run_loss(source);
    for (const double garbage : {double{NAN}, -1e10, kInfinity}) {
      Case dirty = source;
      const Array& mask = source.inputs.at("mask");
      for (auto& [name, array] : dirty.inputs) {
        if (name == "mask" || name == "weight") continue;
        const int64_t width = array.size() / mask.size();
        for (int64_t i = 0; i < array.size(); ++i) {
          if (mask.get(i / width) == 0) array.set(i, name == "token_ids" ? -100 : garbage);
        }
      }
      expect_same_bits(run_loss(dirty), clean);
    }
  }
}

TEST_P(Numbers, NothingLiveGivesZeros) {
  for (const CaseShape& shape :
       {CaseShape{.masked = 2}, CaseShape{.positions = 0}, CaseShape{.sequences = 0},
        CaseShape{.positions = 0, .packed = true},
        CaseShape{.positions = 40, .bias = true, .masked = 2}}) {
    for (const LossType type : {LossType::kDapo, LossType::kGeoMean}) {
      Case source = random_case(fitted(shape), 5);
      source.objective = {.loss_type = type, .beta = 0.1, .entropy_coef = 0.1};
      for (const double share : {0.0, 1.0}) {
        for (const auto& [name, array] : run_loss(source, squeezed(source, share))) {
          for (int64_t i = 0; i < array.size(); ++i) ASSERT_EQ(array.get(i), 0) << name;
        }
      }
    }
  }
}

TEST_P(Numbers, ABadIdIsReportedAndNeverRead) {
  for (const double id : {-1.0, 53.0, 0x1p32, -0x1p40}) {
    Case source = random_case(fitted({.masked = 0}), 6);
    source.inputs.at("token_ids").set(17, id);
    source.inputs.at("token_ids").set(19, id);
    const Arrays results = run_faulty(source, "live position 17 ");
    EXPECT_TRUE(std::isnan(results.at("logprobs").get(17)));
    EXPECT_LT(results.at("logprobs").get(18), 0);
  }
}

TEST_P(Numbers, OffsetsThatDoNotRiseAreReported) {
  Case source = random_case(fitted({.sequences = 5, .positions = 30, .packed = true}), 7);
  source.objective.importance_sampling_level = ImportanceSamplingLevel::kSequence;
  const std::pair<int, double> edits[] = {
      {0, 1}, {2, -5}, {3, 1e9}, {5, source.inputs.at("cu_seqlens").get(5) + 1}};
  for (const auto& [entry, value] : edits) {
    Case broken = source;
    broken.inputs.at("cu_seqlens").set(entry, value);
    run_faulty(broken,
               concat("cu_seqlens must rise from 0 to the number of tokens, and entry ", entry));
  }
  Stage stage(device());
  StagedCase staged(source, stage);
  const auto run_short = [&](auto args) {
    args.tokens.max_seqlen = 29;
    must(plan_and_run(shared_engine(), args, options(), stage));
  };
  is_linear() ? run_short(staged.linear_grpo_loss()) : run_short(staged.grpo_loss());
  EXPECT_EQ(message_of(collect_results(stage).status()), "sequence 0 is longer than max_seqlen");
}

TEST_P(Numbers, ASequenceMayBeLongerThan65535) {
  check_loss(
      random_case(fitted({.sequences = 2, .positions = 66001, .hidden = 8, .vocab = 17}), 8));
}

TEST_P(Numbers, UnequalMicroBatchesSumToTheWhole) {
  Case whole = random_case(fitted({.sequences = 5, .masked = 0}), 9);
  whole.objective = {.beta = 0.1, .entropy_coef = 0.1, .num_items_in_batch = 35.0};
  Arrays sums;
  for (const bool first : {true, false}) {
    Case part = whole;
    for (auto& [name, array] : part.inputs) {
      if (name == "weight") continue;
      const size_t cut = array.bytes.size() / 5;
      array.bytes = first ? array.bytes.substr(0, cut) : array.bytes.substr(cut);
      array.shape[0] = first ? 1 : 4;
    }
    for (const auto& [name, array] : run_loss(part)) {
      if (name != "loss" && name != "grad_weight") continue;
      Array& sum = sums.try_emplace(name, DType::kFloat64, array.shape).first->second;
      for (int64_t i = 0; i < sum.size(); ++i) sum.set(i, sum.get(i) + array.get(i));
    }
  }
  expect_close(reference::loss(whole), sums, whole.rows().dtype);
}

TEST_P(Numbers, TheLossScaleAppliesBeforeFp16Rounds) {
  if (is_wgmma()) GTEST_SKIP() << "fp16 takes the portable routes";
  CaseShape shape = tiled();
  shape.dtype = DType::kFloat16;
  Case source = random_case(shape, 10);
  source.objective = {.loss_scale = 65536.0, .num_items_in_batch = 1e6};
  check_loss(source);
}

TEST_P(Numbers, NewLengthsAndSettingsCompileNothing) {
  Engine engine({.cache_dir = ""});
  int64_t after_first = 0;
  for (int i = 0; i < 100; ++i) {
    Case source =
        random_case(fitted({.sequences = 1 + i % 3, .positions = 1 + i, .masked = i % 2 * 0.3}), i);
    source.transform.temperature = 1 + 0.01 * i;
    source.objective = {.loss_type = static_cast<LossType>(i % 3),
                        .epsilon_high = 0.2 + 0.001 * i,
                        .beta = 0.01 * i,
                        .entropy_coef = 0.001 * i};
    run_loss(source, options(), nullptr, engine);
    if (i == 0) after_first = engine.counters().compiles;
  }
  EXPECT_GT(after_first, 0);
  EXPECT_EQ(engine.counters().compiles, after_first);
}

GRPOJIT_TEST_ON(Numbers, all_venues());

TEST(Reference, KeepsItsRelativeAccuracyOnAConfidentToken) {
  Case source = random_case({.sequences = 1, .positions = 1, .vocab = 2, .masked = 0}, 1);
  source.inputs.at("token_ids").set(0, 0);
  source.inputs.at("logits").set(0, 50);
  source.inputs.at("logits").set(1, 0);
  reference::add_per_token(source, "grad_logprobs", 1, 1, 1);
  const Arrays results = reference::logprobs(source);
  EXPECT_DOUBLE_EQ(results.at("logprobs").get(0), -std::exp(-50.0));
  EXPECT_DOUBLE_EQ(results.at("grad_logits").get(0), std::exp(-50.0));
}

using Logits = VenueTest;

TEST_P(Logits, TheGradientOverwritesThemOnlyWhenAsked) {
  const tools::LayoutFor sliced = [](const std::string&) { return tools::Layout{11, 0, 1}; };
  for (const auto level : {ImportanceSamplingLevel::kToken, ImportanceSamplingLevel::kSequence}) {
    Case source = random_case({.vocab = 50257, .dtype = DType::kBFloat16}, 1);
    source.objective.importance_sampling_level = level;
    Stage stage(device(), sliced);
    GrpoLossArgs args = StagedCase(source, stage).grpo_loss();
    stage.fetch_as("logits", "logits");
    must(plan_and_run(shared_engine(), args, options(), stage));
    Arrays apart = must(collect_results(stage));
    EXPECT_TRUE(apart.extract("logits").mapped() == source.inputs.at("logits"));

    args.grad_logits.data = const_cast<void*>(args.logits.data);
    stage.fetch_as("logits", "grad_logits");
    must(plan_and_run(shared_engine(), args, options(), stage));
    expect_same_bits(must(collect_results(stage)), apart);
  }
}

GRPOJIT_TEST_ON(Logits, logits_venues());

}  // namespace
}  // namespace grpojit::test
