#include "tools/bench/calls.h"

namespace grpojit::tools {
namespace {

absl::StatusOr<Prepared> prepare_both(const VaryBoth& vary, const PlanOptions& options, int parts,
                                      Workload& workload, Engine& engine, jit::Device& device) {
  const auto saved = std::make_shared<SavedState>();
  LinearLogprobsArgs forward = workload.linear_logprobs();
  LinearLogprobsBackwardArgs backward = workload.linear_logprobs_backward();
  if (vary) vary(workload, forward, backward);
  forward.saved = backward.saved = saved.get();
  const int tokens = workload.shape().tokens() / parts;
  // The later micro-batches add to the weight gradient.
  const auto backward_of = [=](int part) {
    LinearLogprobsBackwardArgs args = part_of(backward, 0, tokens, part);
    args.gradients.accumulate = part > 0;
    return args;
  };
  Prepared prepared;
  GRPOJIT_ASSIGN_OR_RETURN(
      const Plan first, plan_into(prepared, part_of(forward, 0, tokens), options, engine, device));
  GRPOJIT_ASSIGN_OR_RETURN(const Plan second,
                           plan_into(prepared, backward_of(parts - 1), options, engine, device));
  const auto stage = std::make_shared<Stage>(device);
  saved->buffer = stage->scratch("saved", first.saved_bytes());
  const Launch launch{.workspace = stage->scratch("workspace", std::max(first.workspace_bytes(),
                                                                        second.workspace_bytes()))};
  GRPOJIT_RETURN_IF_ERROR(stage->status());
  prepared.memory_bytes = saved->buffer.bytes + launch.workspace.bytes;
  prepared.run = [=, keep = std::pair(stage, saved)] {
    for (int i = 0; i < parts; ++i) {
      GRPOJIT_RETURN_IF_ERROR(from_public(first.run(part_of(forward, 0, tokens, i), launch)));
      GRPOJIT_RETURN_IF_ERROR(from_public(second.run(backward_of(i), launch)));
    }
    return absl::OkStatus();
  };
  return prepared;
}

}  // namespace

absl::StatusOr<Plan> plan_into(Prepared& prepared, ArgsRef args, const PlanOptions& options,
                               Engine& engine, jit::Device& device) {
  GRPOJIT_ASSIGN_OR_RETURN(Plan plan, engine.plan(args, options, device));
  GRPOJIT_ASSIGN_OR_RETURN(FamilyConfigs configs, configs_of_call(args, plan.route(), device));
  prepared.configs.merge(configs);
  if (prepared.plan.empty()) prepared.plan = plan.explain();
  return plan;
}

Prepare linear_loss(const VaryLoss& vary, const PlanOptions& options) {
  const auto make_args = [=](Workload& workload) {
    LinearGrpoLossArgs args = workload.linear_grpo_loss();
    if (vary) vary(workload, args);
    return args;
  };
  return one_call(make_args, options);
}

Prepare forward_and_backward(const VaryBoth& vary, const PlanOptions& options, int micro_batches) {
  return std::bind_front(prepare_both, vary, options, micro_batches);
}

void freeze(Workload& /*workload*/, LinearLogprobsArgs& forward,
            LinearLogprobsBackwardArgs& backward) {
  // A backward whose state is not filled yet cannot know that its forward will save a gradient.
  forward.head.frozen = backward.head.frozen = true;
  backward.gradients.grad_weight = {};
}

Floor floor_of(const std::string& name, const std::function<absl::Status(Workload&)>& run) {
  return {name, [=](Workload& workload, Engine& /*engine*/, jit::Device& /*device*/) {
            return Prepared{[run, &workload] { return run(workload); }};
          }};
}

Floor products(int count) {
  return floor_of(concat(count, count == 1 ? " product" : " products"),
                  [=](Workload& workload) { return workload.library_products(count, nullptr); });
}

}  // namespace grpojit::tools
