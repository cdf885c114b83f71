#include <cmath>

#include "tests/support/venue.h"
#include "tools/reference/model.h"

namespace grpojit::test {
namespace {

using ::testing::DoubleNear;
using ::testing::Each;
using ::testing::Pointwise;
using Values = std::vector<double>;

class Advantages : public VenueTest {
 protected:
  static absl::StatusOr<Values> advantages(const Values& rewards, AdvantageEstimator estimator,
                                           int64_t group_size, const Values& offsets = {},
                                           DType dtype = DType::kFloat32) {
    Stage stage(device());
    const auto place = [&](const char* name, DType type, const Values& values) {
      Array array(type, {std::ssize(values)});
      for (int64_t i = 0; i < array.size(); ++i) array.set(i, values[i]);
      return stage.input(name, array);
    };
    const GroupAdvantagesArgs args{
        .rewards = place("rewards", dtype, rewards),
        .group_size = group_size,
        .group_offsets = offsets.empty() ? Tensor{} : place("offsets", DType::kInt64, offsets),
        .estimator = estimator,
        .advantages = stage.output("advantages", DType::kFloat32, {std::ssize(rewards)}),
        .status = stage.output("status", DType::kInt64, {})};
    GRPOJIT_RETURN_IF_ERROR(shared_engine().run(args, {}, {}, device()));
    GRPOJIT_ASSIGN_OR_RETURN(Arrays results, collect_results(stage));
    return reference::values_of({std::move(results)}, "advantages");
  }
};

TEST_P(Advantages, FollowEachEstimatorsFormula) {
  const Values rewards{1, 2, 3, 10, 10, 16};
  const auto near = [](const Values& expected) { return Pointwise(DoubleNear(1e-6), expected); };
  EXPECT_THAT(must(advantages(rewards, AdvantageEstimator::kDrGrpo, 3)),
              near({-1, 0, 1, -2, -2, 4}));
  EXPECT_THAT(must(advantages(rewards, AdvantageEstimator::kLeaveOneOut, 3)),
              near({-1.5, 0, 1.5, -3, -3, 6}));
  const double first = 1 / (1 + 1e-4);
  const double second = 1 / (std::sqrt(12) + 1e-4);
  EXPECT_THAT(must(advantages(rewards, AdvantageEstimator::kGrpo, 3)),
              near({-first, 0, first, -2 * second, -2 * second, 4 * second}));
  const double batch = 1 / (std::sqrt(176.0 / 5) + 1e-4);
  EXPECT_THAT(must(advantages(rewards, AdvantageEstimator::kBatchScaled, 3)),
              near({-batch, 0, batch, -2 * batch, -2 * batch, 4 * batch}));
  EXPECT_THAT(must(advantages(rewards, AdvantageEstimator::kUnscaledPassAtK, 3)),
              near({0, 0, 1, 0, 0, 6}));
  EXPECT_THAT(must(advantages(rewards, AdvantageEstimator::kPassAtK, 3)),
              near({0, 0, first, 0, 0, 6 * second}));
  EXPECT_THAT(must(advantages({0, 0, 3, NAN, 0, 0}, AdvantageEstimator::kGpg, 3)),
              near({-5, -5, 10, 0, 0, 0}));
}

TEST_P(Advantages, RewardsMayHaveAnyDType) {
  for (size_t i = 0; i < names_of(DType{}).size(); ++i) {
    const auto dtype = static_cast<DType>(i);
    const double low = dtype == DType::kBool || dtype == DType::kUInt8 ? 0 : -3;
    EXPECT_EQ(must(advantages({1, low}, AdvantageEstimator::kLeaveOneOut, 2, {}, dtype)),
              (Values{1 - low, low - 1}))
        << name_of(dtype);
  }
}

TEST_P(Advantages, EqualRewardsGiveExactlyZero) {
  for (size_t i = 0; i < names_of(AdvantageEstimator{}).size(); ++i) {
    for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
      Values rewards(8, 0.7);
      rewards.resize(15, 0.1);
      rewards.push_back(5);
      EXPECT_THAT(
          must(advantages(rewards, static_cast<AdvantageEstimator>(i), 0, {0, 8, 15, 16}, dtype)),
          Each(0.0));
    }
  }
}

TEST_P(Advantages, NanRewardsAreLeftOutOfUnevenGroups) {
  EXPECT_EQ(must(advantages({NAN, 1, 3, NAN, NAN, 0, 4, NAN, 8}, AdvantageEstimator::kLeaveOneOut,
                            0, {0, 3, 3, 5, 9})),
            (Values{0, -2, 2, 0, 0, -6, 0, 0, 6}));
}

TEST_P(Advantages, AnInfiniteRewardShowsInItsGroup) {
  for (size_t i = 0; i < names_of(AdvantageEstimator{}).size(); ++i) {
    for (const Values& rewards : {Values{INFINITY, 1, 2}, Values{1, 2, INFINITY}}) {
      const Values results = must(advantages(rewards, static_cast<AdvantageEstimator>(i), 3));
      EXPECT_FALSE(std::isfinite(results[0] + results[1] + results[2]));
    }
  }
}

TEST_P(Advantages, ManyGroupsAreAllWritten) {
  Values rewards;
  Values expected;
  for (int i = 0; i < 3000; ++i) {
    rewards.push_back(i);
    expected.push_back(i % 3 - 1);
  }
  EXPECT_EQ(must(advantages(rewards, AdvantageEstimator::kDrGrpo, 3)), expected);
}

TEST_P(Advantages, BadGroupsAreNamed) {
  const auto error = [](int64_t size, const Values& offsets) {
    return message_of(advantages({1, 2, 3}, AdvantageEstimator::kGrpo, size, offsets).status());
  };
  EXPECT_THAT(error(2, {}), HasSubstr("group_size is 2, which does not divide the 3 rewards"));
  EXPECT_THAT(error(0, {}), HasSubstr("give one of group_size and group_offsets"));
  EXPECT_THAT(error(0, {0, 2, 1, 3}), HasSubstr("entry 2 does not"));
  EXPECT_THAT(error(0, {0, 900}), HasSubstr("entry 1 does not"));
}

GRPOJIT_TEST_ON(Advantages, logits_venues());

}  // namespace
}  // namespace grpojit::test
