// A vocabulary split across ranks, each a thread, gives the results of the whole.

#include <future>

#include "tests/support/thread_ranks.h"
#include "tools/reference/policies.h"

namespace grpojit::test {
namespace {

class Shards : public VenueTest {
 protected:
  using RankBody = std::function<void(StagedCase&, Stage&, const VocabShard&)>;

  static void run(ArgsRef args, Stage& stage, const PlanOptions& plan = options()) {
    must(plan_and_run(shared_engine(), args, plan, stage));
  }

  static void loss(StagedCase& staged, Stage& stage, const VocabShard& shard) {
    const auto with_shard = [&](auto args) {
      args.shard = shard;
      run(args, stage, is_lean() ? squeezed(args, 0.5) : options());
    };
    is_linear() ? with_shard(staged.linear_grpo_loss()) : with_shard(staged.grpo_loss());
  }

  // Rank 0 takes another route than the rest, and the backward runs twice.
  static void logprobs(StagedCase& staged, Stage& stage, const VocabShard& shard) {
    if (!is_linear()) {
      LogprobsArgs forward = staged.logprobs();
      LogprobsBackwardArgs backward = staged.logprobs_backward();
      forward.shard = backward.shard = shard;
      run(forward, stage);
      return run(backward, stage);
    }
    PlanOptions plan = options();
    if (shard.rank == 0) plan.route = is_lean() ? Route::kPortable : Route::kPortableLean;
    SavedState saved;
    LinearLogprobsArgs forward = staged.linear_logprobs();
    LinearLogprobsBackwardArgs backward = staged.linear_logprobs_backward();
    forward.shard = backward.shard = shard;
    forward.saved = backward.saved = &saved;
    saved.buffer =
        stage.scratch("saved", must(shared_engine().plan(forward, plan, device())).saved_bytes());
    for (const ArgsRef args : {ArgsRef(forward), ArgsRef(backward), ArgsRef(backward)})
      run(args, stage, plan);
  }

  // Returns how many floats each rank sent.
  static size_t check(const Case& whole, const Arrays& expected, const std::vector<int64_t>& widths,
                      const RankBody& body) {
    const int64_t vocab =
        is_linear() ? whole.inputs.at("weight").shape[0] : whole.rows().shape.back();
    const auto ranks = static_cast<int>(widths.size());
    ThreadRanks group(ranks, device());
    std::vector<std::future<Arrays>> results;
    for (int64_t rank = 0, offset = 0; rank < ranks; offset += widths[rank++]) {
      results.push_back(std::async(std::launch::async, [&, rank = static_cast<int>(rank), offset] {
        const std::shared_ptr<void> leave(nullptr, [&](void* /*nothing*/) { group.leave(); });
        Case own = whole;
        own.inputs = cut(whole.inputs, offset, widths[rank], std::nan(""));
        Stage stage(device(), [](const std::string& /*name*/) { return tools::Layout{64}; });
        StagedCase staged(own, stage);
        body(staged, stage, {ranks, rank, offset, vocab, group.all_reduce_of(rank)});
        return must(collect_results(stage));
      }));
    }
    // The tolerances are for whole gradients, so the shards' are put together.
    Arrays joined = expected;
    for (int64_t rank = 0, offset = 0; rank < ranks; offset += widths[rank++]) {
      const Arrays own = results[rank].get();
      for (const auto& [name, places] : cut(numbered(expected), offset, widths[rank], -1)) {
        if (rank > 0 && !is_split(name)) {
          EXPECT_TRUE(own.at(name) == joined.at(name)) << name << " differs between ranks";
        } else if (!is_split(name)) {
          joined[name] = own.at(name);
        }
        for (int64_t i = 0; is_split(name) && i < places.size(); ++i) {
          if (places.get(i) >= 0)
            joined[name].set(static_cast<int64_t>(places.get(i)), own.at(name).get(i));
          if (places.get(i) < 0 && own.at(name).get(i) != 0)
            ADD_FAILURE() << name << " of the padding";
        }
      }
    }
    expect_close(joined, expected, whole.rows().dtype);
    return group.floats();
  }

 private:
  static bool is_split(const std::string& name) {
    return name.starts_with("grad_") && name != "grad_hidden";
  }

  static Arrays numbered(Arrays arrays) {
    for (auto& [name, array] : arrays) {
      array = Array(DType::kFloat64, array.shape);
      for (int64_t i = 0; i < array.size(); ++i) array.set(i, static_cast<double>(i));
    }
    return arrays;
  }
};

// Uneven, then partly padding, then all padding.
const std::vector<int64_t> kWidths{301, 264, 256, 8};

TEST_P(Shards, EachLossMatchesTheWholeAndOnlyStatisticsAndTheHiddenGradientCross) {
  for (const DType dtype : dtypes()) {
    CaseShape shape =
        fitted({.sequences = 4, .positions = 40, .vocab = 811, .dtype = dtype, .bias = true});
    shape.packed = dtype != DType::kBFloat16;
    Case source = random_case(shape, 1);
    for (const Objective& objective :
         {Objective{.beta = 0.1},
          Objective{.importance_sampling_level = ImportanceSamplingLevel::kSequence,
                    .entropy_coef = 0.05}}) {
      source.objective = objective;
      EXPECT_EQ(check(source, reference::loss(source), kWidths, loss),
                source.inputs.at("token_ids").size() * (4 * kWidths.size() + shape.hidden));
    }
  }
}

TEST_P(Shards, EachRankSavesWorkUnderAGradientTolerance) {
  if (!is_linear() || is_lean()) GTEST_SKIP() << "this route leaves no work out";
  Case source = reference::policy_case(reference::Policy::kPeaked,
                                       {.positions = 66, .dtype = DType::kBFloat16}, 1);
  const Arrays expected = reference::loss(source);
  source.gradient_tolerance = 2e-3;
  check(source, expected, {2400, 2104},
        [](StagedCase& staged, Stage& stage, const VocabShard& shard) {
          loss(staged, stage, shard);
          const Array work = must(stage.download()).at("gradient_work");
          EXPECT_LT(std::max(work.get(0), work.get(1)), 0.95) << "rank " << shard.rank;
        });
}

TEST_P(Shards, LogprobsAndTwoBackwardsMatchTheWholeWhateverEachRanksRoute) {
  Case source = random_case(fitted({.sequences = 4,
                                    .positions = 40,
                                    .vocab = 811,
                                    .transform = {.temperature = 0.7, .logit_softcap = 30}}),
                            2);
  reference::add_per_token(source, "grad_logprobs", -1, 1, 1);
  reference::add_per_token(source, "grad_entropy", -1, 1, 2);
  check(source, reference::logprobs(source), kWidths, logprobs);
}

TEST_P(Shards, SupportsScoreIdsAndTheExtraStatisticsMatchTheWhole) {
  for (const bool support : {false, true}) {
    SCOPED_TRACE(support ? "with a support" : "over the whole vocabulary");
    Case source =
        random_case(fitted({.sequences = 4, .positions = 40, .vocab = 811, .bias = true}), 6);
    reference::add_per_token(source, "temperature", 0.7, 1.3, 6);
    if (support) {
      reference::add_id_lists(source, "support", 5, true, 6);
      // Some of the supports were cut.
      for (int64_t i = 0; i < source.inputs.at("support_ids").size(); i += 11)
        source.inputs.at("support_ids").set(i, kWholeVocabulary);
      reference::draw_rollout_logprobs(source, 6);
      check(source, reference::loss(source), kWidths, loss);
      // By default a head takes the sparse route.
      check(source, reference::loss(source), kWidths,
            [](StagedCase& staged, Stage& stage, const VocabShard& shard) {
              if (!is_linear()) return loss(staged, stage, shard);
              LinearGrpoLossArgs args = staged.linear_grpo_loss();
              args.shard = shard;
              run(args, stage, {.device = options().device});
            });
    }
    reference::add_id_lists(source, "score", 7, !support, 7);
    reference::add_score_upstream(source, 7);
    source.extra_statistics = true;
    check(source, reference::logprobs(source), kWidths, logprobs);
  }
}

TEST_P(Shards, ATieForTheTopGoesToTheLowerIdAcrossShards) {
  Case source = random_case(
      fitted({.sequences = 1, .positions = 3, .vocab = 811, .bias = true, .masked = 0}), 8);
  if (is_linear())
    source.inputs.at("weight") = Array(source.rows().dtype, source.inputs.at("weight").shape);
  Array& logits = source.inputs.at(is_linear() ? "bias" : "logits");
  for (int64_t i = 0; i < logits.size(); ++i) logits.set(i, i % 811 % 300 == 100 ? 2 : -3);
  for (int i = 0; i < 3; ++i) source.inputs.at("token_ids").set(i, 100 + 300 * i);
  reference::add_per_token(source, "grad_logprobs", -1, 1, 8);
  source.extra_statistics = true;
  check(source, {{"is_top1", reference::logprobs(source).at("is_top1")}}, kWidths, logprobs);
}

TEST_P(Shards, ConfidentTokensKeepTheirGradient) {
  for (const DType dtype : dtypes()) {
    Case source = random_case(
        fitted({.sequences = 2, .positions = 24, .hidden = 256, .vocab = 811, .dtype = dtype}), 5);
    reference::make_confident(source);
    check(source, reference::logprobs(source), kWidths, logprobs);
  }
}

TEST_P(Shards, AShardMayHoldAlmostNoneOfTheMassOrNone) {
  for (const double shift : {-30.0, -500.0, -std::numeric_limits<double>::infinity()}) {
    SCOPED_TRACE(shift);
    Case source =
        random_case(fitted({.sequences = 4, .positions = 40, .vocab = 811, .bias = true}), 3);
    Array& shifted = source.inputs.at(is_linear() ? "bias" : "logits");
    for (int64_t i = 0; i < shifted.size(); ++i) {
      if (i % 811 < kWidths[0]) shifted.set(i, shifted.get(i) + shift);
    }
    Array& ids = source.inputs.at("token_ids");
    for (int64_t i = 0; std::isinf(shift) && i < ids.size(); ++i)
      ids.set(i, std::max<double>(ids.get(i), 400));
    source.inputs.erase("old_logprobs");
    source.inputs.erase("ref_logprobs");
    check(source, reference::loss(source), kWidths, loss);
  }
}

TEST_P(Shards, AFailedCollectiveOrAWrongShardIsAnError) {
  const Case source = random_case(fitted({}), 4);
  const auto refusal = [&](const VocabShard& shard) {
    Stage stage(device());
    StagedCase staged(source, stage);
    const auto with_shard = [&](auto args) {
      args.shard = shard;
      return message_of(shared_engine().run(args, options(), {}, device()));
    };
    return is_linear() ? with_shard(staged.linear_grpo_loss()) : with_shard(staged.grpo_loss());
  };
  const AllReduce fails = [](float* /*data*/, size_t /*count*/, void* /*stream*/) {
    return Status(StatusCode::kInternal, "a link is down");
  };
  EXPECT_THAT(refusal({2, 0, 0, 100, fails}), HasSubstr("all_reduce failed: a link is down"));
  EXPECT_THAT(refusal({2, 2, 0, 100, fails}), HasSubstr("rank is 2"));
  EXPECT_THAT(refusal({2, 0, 0, 0, fails}), HasSubstr("vocab_size is 0"));
  EXPECT_THAT(refusal({2, 0, 0, 100}), HasSubstr("all_reduce is missing"));
}

GRPOJIT_TEST_ON(Shards, all_venues());

}  // namespace
}  // namespace grpojit::test
