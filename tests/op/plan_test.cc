// The checker on plans with planted flaws, and an operation that knows only lib/op.

#include "lib/op/one_kernel.h"
#include "lib/op/source_builder.h"
#include "lib/tune/tuner.h"
#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

using enum op::Access;

// Two values share the workspace's 256 bytes, and a third has the next 256.
class PlantedPlan : public ::testing::Test {
 protected:
  enum : uint8_t { kFirst, kSecond, kApart };

  void add(op::Access access, int value) {
    plan_.steps.push_back({.action = {"a step"}, .uses = {{0, access, value}}});
  }
  void add_loop_over(int steps) { plan_.steps.push_back({.action = {"a loop"}, .body = steps}); }
  std::string flaw() const { return message_of(op::check_plan(plan_)); }

  op::Plan plan_{.bytes = {512},
                 .values = {{"the first", {.rows = 4, .columns = 16, .pitch = 64}},
                            {"the second", {.rows = 4, .columns = 16, .pitch = 64}},
                            {"the third", {.offset = 256, .rows = 4, .columns = 16, .pitch = 64}}}};
};

TEST_F(PlantedPlan, MemoryIsFreeAfterItsLastRead) {
  add(kWrite, kFirst);
  add(kWrite, kApart);
  add(kRead, kFirst);
  add(kWrite, kSecond);
  add(kRead, kApart);
  EXPECT_EQ(flaw(), "");
  add(kRead, kFirst);
  EXPECT_THAT(flaw(), HasSubstr("the second and the first share memory"));
}

TEST_F(PlantedPlan, AValueMayCoverSeveralOthersOnlyIfAllAreDoneWith) {
  plan_.values[kSecond].region.rows = 8;
  add(kWrite, kFirst);
  add(kWrite, kApart);
  add(kWrite, kSecond);
  EXPECT_EQ(flaw(), "");
  add(kRead, kApart);
  EXPECT_THAT(flaw(), HasSubstr("the second and the third share memory"));
}

TEST_F(PlantedPlan, WhatALoopReadsFromOutsideLastsThroughAllItsRounds) {
  add(kWrite, kFirst);
  add_loop_over(2);
  add(kRead, kFirst);
  add(kWrite, kSecond);
  EXPECT_THAT(flaw(), HasSubstr("share memory"));
  plan_.steps[1].body = 1;
  EXPECT_EQ(flaw(), "");
}

TEST_F(PlantedPlan, SoDoesWhatALoopBuilds) {
  add_loop_over(2);
  add(kWrite, kFirst);
  add(kWrite, kSecond);
  EXPECT_EQ(flaw(), "");
  plan_.steps[2].uses[0].access = kBuild;
  EXPECT_THAT(flaw(), HasSubstr("share memory"));
}

TEST_F(PlantedPlan, AValueMustFitAndBeWrittenFirst) {
  add(kUpdate, kApart);
  EXPECT_THAT(flaw(), HasSubstr("reads the third before it is written"));
  plan_.values[kApart].lifetime = op::kInput;
  EXPECT_EQ(flaw(), "");
  plan_.steps[0].uses[0].rows = 5;
  EXPECT_THAT(flaw(), HasSubstr("passes the end of the third"));
  plan_.values[kApart].region.rows = 5;
  EXPECT_THAT(flaw(), HasSubstr("the third does not fit"));
}

TEST_F(PlantedPlan, ALentOutputIsWrittenWholeAndAfterItsLoan) {
  plan_.bytes[op::kLentOutput] = 256;
  plan_.values[kFirst].region.space = plan_.values[kSecond].region.space = op::kLentOutput;
  add(kWrite, kFirst);
  EXPECT_THAT(flaw(), HasSubstr("part of an output is never written"));
  plan_.values[kSecond].lifetime = op::kOutput;
  add(kWrite, kSecond);
  EXPECT_EQ(flaw(), "");
  std::swap(plan_.steps[0], plan_.steps[1]);
  EXPECT_THAT(flaw(), HasSubstr("share memory"));
}

struct SquareArgs {
  float* number;
};

constexpr const char* kSquareKernels[] = {"square"};
constexpr op::FamilyInfo kSquare{
    .name = "square",
    .kernels = kSquareKernels,
    .configs = op::one_config<32>,
    .define = [](op::SourceBuilder& source) {
      source.append_outside_spec(
          "extern \"C\" void square(float* const* number, long) { **number *= **number; }\n");
    }};

void launch_square(op::Queue& queue, const SquareArgs& args) {
  queue.launch<SquareArgs>({kSquare}, 1, args);
}

TEST(NewOperation, IsPlannedLoadedAndRunWithNoChangeElsewhere) {
  jit::Device& device = *must(open_device(Device::cpu()));
  float number = 3;
  const op::OneKernel<kSquare, SquareArgs, launch_square> call("square", {&number});
  const op::Plan plan = must(call.plan(device.info(), {}));
  EXPECT_OK(op::check_plan(plan));

  Telemetry telemetry(nullptr);
  cache::Store store({});
  jit::KernelCache kernels(store, telemetry, /*may_compile=*/true);
  Tuner tuner(kernels, store, telemetry, 1, {});
  const Tuner::Choice choice = must(tuner.choose({call, plan, {}, Autotune::kOn, device, {}}));
  EXPECT_OK(op::execute(call, plan, **choice.kernels, device, {}));
  EXPECT_EQ(number, 9);
}

}  // namespace
}  // namespace grpojit::test
