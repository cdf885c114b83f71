// Rewards to advantages, in one block.

#include "lib/op/one_kernel.h"
#include "lib/op/tensor_checker.h"
#include "templates/advantages/args.h"

namespace grpojit::advantages {
namespace {

constexpr const char* kKernels[] = {"group_advantages"};
constexpr op::FamilyInfo kFamily{.name = "advantages",
                                 .kernels = kKernels,
                                 .configs = op::one_config<256>,
                                 .headers = {"advantages/advantages.h"}};

void launch(op::Queue& queue, const abi::AdvantagesArgs& args) {
  queue.launch<abi::AdvantagesArgs>({kFamily}, 1, args);
}

using Call = op::OneKernel<kFamily, abi::AdvantagesArgs, launch>;

void take_groups(op::TensorChecker& checker, abi::AdvantagesArgs& kernel) {
  const op::Named offsets = checker.named(tensor::kGroupOffsets);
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

op::CheckedCall check(const op::Descriptor& self, const Arguments& args, op::Purpose purpose) {
  const GroupAdvantagesArgs& settings = *args.advantages;
  op::TensorChecker checker(args, purpose);
  abi::AdvantagesArgs kernel{.epsilon = settings.epsilon,
                             .estimator = static_cast<abi::AdvantageEstimator>(settings.estimator),
                             .keep_lone_rewards = settings.keep_lone_rewards};
  const op::Named rewards = checker.named(tensor::kRewards);
  const op::Named advantages = checker.written(tensor::kAdvantages);
  kernel.count = checker.length_of(rewards, "[B]", 0);
  kernel.rewards = checker.vector(rewards, kTensors[tensor::kRewards].dtypes, kernel.count);
  checker.require(advantages);
  kernel.advantages = checker.vector(advantages, kFloat32, kernel.count);
  checker.forbid_overlap(advantages, rewards);
  take_groups(checker, kernel);
  checker.fail(check_settings(settings));
  kernel.status = reinterpret_cast<abi::i64*>(
      checker.one_element(checker.named(tensor::kStatus), only(DType::kInt64)).data);
  GRPOJIT_RETURN_IF_ERROR(checker.status());
  return std::make_unique<Call>(self.name, kernel, kernel.count);
}

}  // namespace

extern constexpr op::Descriptor kGroupAdvantages{
    .name = "group_advantages",
    .signature = op::kSignatureOf<GroupAdvantagesArgs>,
    .required = {tensor::kRewards, tensor::kAdvantages},
    .check = check,
    .prewarm = Call::prewarm};

}  // namespace grpojit::advantages
