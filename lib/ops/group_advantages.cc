// Rewards to advantages, in one block.

#include "lib/ops/call_checker.h"

namespace grpojit::ops {
namespace {

void take_groups(CallChecker& checker, abi::AdvantagesArgs& kernel) {
  const Named offsets = checker.named(tensor::kGroupOffsets);
  const int64_t group_size = checker.args.advantages->group_size;
  if (offsets.tensor.present() == (group_size != 0)) {
    checker.fail(invalid("give one of group_size and group_offsets"));
  } else if (offsets.tensor.present()) {
    kernel.groups = checker.length_of(offsets, "[groups + 1]", 1) - 1;
    kernel.offsets = checker.vector(offsets, kIndices, kernel.groups + 1);
  } else if (group_size < 0 || group_size > kMaxTokens || kernel.count % group_size != 0) {
    checker.fail(invalid("group_size is ", group_size, ", which does not divide the ", kernel.count,
                         " rewards"));
  } else {
    kernel.group_size = static_cast<int>(group_size);
    kernel.groups = kernel.count / kernel.group_size;
  }
}

void check_group_advantages(CallChecker& checker) {
  const GroupAdvantagesArgs& settings = *checker.args.advantages;
  head::Call& call = checker.call;
  abi::AdvantagesArgs& kernel = call.advantages;
  const Named rewards = checker.named(tensor::kRewards);
  // The table has the advantages as the losses read them. Here they are written.
  Named advantages = checker.named(tensor::kAdvantages);
  advantages.written = true;
  kernel.count = call.shape.tokens = checker.length_of(rewards, "[B]", 0);
  kernel.rewards = checker.vector(rewards, kTensors[tensor::kRewards].dtypes, kernel.count);
  checker.require(advantages);
  kernel.advantages = checker.vector(advantages, kFloat32, kernel.count);
  checker.forbid_overlap(advantages, rewards);
  take_groups(checker, kernel);
  checker.fail(check_settings(settings));
  kernel.estimator = static_cast<abi::AdvantageEstimator>(settings.estimator);
  kernel.keep_lone_rewards = settings.keep_lone_rewards;
  kernel.epsilon = settings.epsilon;
  checker.take_tensor(tensor::kStatus);
  kernel.status = call.status();
}

}  // namespace

constexpr Descriptor kGroupAdvantages{
    .kind = {.id = Operation::kGroupAdvantages, .name = "group_advantages"},
    .signature = kSignatureOf<GroupAdvantagesArgs>,
    .required = {tensor::kRewards, tensor::kAdvantages},
    .check = check_group_advantages,
    .plan = head::plan_direct,
    .families = only_family<kernels::Family::kAdvantages>,
    .run = [](head::Steps& steps) {
      steps.launch(kernels::kRewardsToAdvantages, 1, steps.call.advantages);
    }};

}  // namespace grpojit::ops
