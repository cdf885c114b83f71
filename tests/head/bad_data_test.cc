// Bad data shows in every gradient, since a gradient scaler never looks at the loss. A banned id is
// not bad data.

#include <cmath>

#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

class BadData : public VenueTest {
 protected:
  static Case plain(bool packed = false) {
    return random_case(fitted({.bias = is_linear(), .packed = packed, .masked = 0}), 1);
  }

  // How many of the gradients hold a NaN, and how many there are.
  static std::pair<int, int> spoiled_of(const Stage& stage) {
    std::pair<int, int> counts;
    for (const auto& [name, array] : must(stage.download())) {
      if (!name.starts_with("grad_")) continue;
      bool has_nan = false;
      for (int64_t i = 0; i < array.size(); ++i) has_nan |= std::isnan(array.get(i));
      counts = {counts.first + (has_nan ? 1 : 0), counts.second + 1};
    }
    return counts;
  }

  static void expect_spoiled(const Stage& stage) {
    const auto [spoiled, all] = spoiled_of(stage);
    EXPECT_EQ(all, is_linear() ? 3 : 1);
    EXPECT_EQ(spoiled, all);
  }

  static void expect_spoiled_loss(const Case& source) {
    Stage stage(device());
    run_case(shared_engine(), source, options(), stage).IgnoreError();
    EXPECT_TRUE(std::isnan(must(stage.download()).at("loss").get(0)));
    expect_spoiled(stage);
  }
};

TEST_P(BadData, ALossThatIsNanHasGradientsThatAre) {
  Case source = plain();
  source.inputs.at("token_ids").set(5, -100);
  expect_spoiled_loss(source);
  source = plain();
  reference::add_per_token(source, "temperature", 0.5, 1, 1);
  source.inputs.at("temperature").set(5, 0);
  expect_spoiled_loss(source);
  source = plain(/*packed=*/true);
  source.inputs.at("cu_seqlens").set(0, 1);
  expect_spoiled_loss(source);
  // Its weight has no gradient, and its loss is NaN all the same.
  source = plain();
  source.objective.loss_type = LossType::kDppo;
  source.inputs.at("old_logprobs").set(5, NAN);
  expect_spoiled_loss(source);
}

TEST_P(BadData, ABackwardIsSpoiledOnlyThroughATokenThatItUses) {
  Case source = plain();
  reference::add_per_token(source, "grad_logprobs", 0.5, 1, 1);
  source.inputs.at("token_ids").set(5, -100);
  Stage used(device());
  EXPECT_FALSE(run_case_logprobs(shared_engine(), source, options(), used).ok());
  expect_spoiled(used);
  source.inputs.at("grad_logprobs").set(5, 0);
  Stage left_out(device());
  run_case_logprobs(shared_engine(), source, options(), left_out).IgnoreError();
  EXPECT_EQ(spoiled_of(left_out).first, 0);
}

TEST_P(BadData, ASettingThatIsATensorIsCheckedLikeTheNumber) {
  for (const auto& [name, value] : {std::pair("loss_scale", HUGE_VAL),
                                    {"num_items_in_batch", -3.0},
                                    {"num_items_in_batch", HUGE_VAL},
                                    {"num_sequences", 0.0}}) {
    const Case source = plain();
    Stage stage(device());
    Array number(DType::kFloat32, {});
    number.set(0, value);
    const auto run = [&, name = std::string(name)](auto args) {
      args.objective.num_items_in_batch = args.objective.num_sequences = 3.0;
      for_each_tensor(args.objective, [&](tensor::Id id, auto& field) {
        if (kTensors[id].name == name) field = Scalar(stage.input(name, number));
      });
      must(plan_and_run(shared_engine(), args, options(), stage));
    };
    StagedCase staged(source, stage);
    is_linear() ? run(staged.linear_grpo_loss()) : run(staged.grpo_loss());
    EXPECT_THAT(message_of(collect_results(stage).status()), HasSubstr(concat(name, " is not")));
    expect_spoiled(stage);
  }
}

TEST_P(BadData, ASoftcapLeavesABannedIdBanned) {
  CaseShape shape = tiled();
  shape.bias = is_linear();
  shape.transform.logit_softcap = 3;
  for (const double ban : {-HUGE_VAL, -65504.0}) {
    Case source = random_case(shape, 2);
    Array& banned = source.inputs.at(is_linear() ? "bias" : "logits");
    for (int64_t i = 0; i < banned.size(); ++i) {
      if (i % shape.vocab >= 100) banned.set(i, ban);
    }
    Array& ids = source.inputs.at("token_ids");
    for (int64_t i = 0; i < ids.size(); ++i) ids.set(i, std::fmod(std::abs(ids.get(i)), 100));
    reference::draw_rollout_logprobs(source, 2);
    source.objective.entropy_coef = 0.1;
    const Arrays results = run_loss(source);
    expect_close(results, reference::loss(source), shape.dtype);
    for (int64_t i = 0; i < ids.size(); ++i) EXPECT_LE(results.at("entropy").get(i), std::log(100));
  }
}

GRPOJIT_TEST_ON(BadData, all_venues());

}  // namespace
}  // namespace grpojit::test
