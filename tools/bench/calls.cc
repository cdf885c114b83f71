#include "tools/bench/calls.h"

#include <algorithm>

namespace grpojit::tools {
namespace {

// One of `parts` equal runs of a call's tokens. The later ones add to the weight gradient.
template <typename Args>
Args micro_batch(Args args, int part, int parts) {
  for_each_tensor(args, [&]<typename Field>(tensor::Id id, Field& tensor) {
    if (!tensor.present() || id == tensor::kWeight || id == tensor::kGradWeight) return;
    tensor.shape[0] /= parts;
    using Byte = std::conditional_t<std::is_same_v<Field, ConstTensor>, const char, char>;
    tensor.data = static_cast<Byte*>(tensor.data) +
                  part * tensor.shape[0] * tensor.strides[0] * size_of(tensor.dtype);
  });
  if constexpr (requires { args.gradients; }) args.gradients.accumulate = part > 0;
  return args;
}

absl::StatusOr<Prepared> prepare_both(const Vary& vary, const PlanOptions& options, int parts,
                                      Workload& workload, Engine& engine, jit::Device& device) {
  const auto saved = std::make_shared<SavedState>();
  LinearLogprobsArgs forward = workload.linear_logprobs(workload.shape().tokens());
  LinearLogprobsBackwardArgs backward = workload.linear_logprobs_backward();
  if (vary) vary(workload, forward, backward);
  forward.saved = backward.saved = saved.get();
  GRPOJIT_ASSIGN_OR_RETURN(const Plan first,
                           engine.plan(micro_batch(forward, 0, parts), options, device));
  // A backward whose state is not filled yet cannot know that its forward will save a gradient.
  backward.head.frozen = forward.head.frozen;
  GRPOJIT_ASSIGN_OR_RETURN(const Plan second,
                           engine.plan(micro_batch(backward, parts - 1, parts), options, device));
  GRPOJIT_ASSIGN_OR_RETURN(const auto kept, shared_memory(device, first.saved_bytes()));
  GRPOJIT_ASSIGN_OR_RETURN(
      const auto memory,
      shared_memory(device, std::max(first.workspace_bytes(), second.workspace_bytes())));
  Prepared prepared{
      [=] {
        saved->buffer = {kept->data(), kept->bytes()};
        const Launch launch{nullptr, {memory->data(), memory->bytes()}};
        for (int i = 0; i < parts; ++i) {
          GRPOJIT_RETURN_IF_ERROR(from_public(first.run(micro_batch(forward, i, parts), launch)));
          GRPOJIT_RETURN_IF_ERROR(from_public(second.run(micro_batch(backward, i, parts), launch)));
        }
        return absl::OkStatus();
      },
      kept->bytes() + memory->bytes(), first.explain()};
  GRPOJIT_RETURN_IF_ERROR(note_problem(forward, first, prepared));
  GRPOJIT_RETURN_IF_ERROR(note_problem(backward, second, prepared));
  return prepared;
}

}  // namespace

absl::StatusOr<std::shared_ptr<jit::Memory>> shared_memory(jit::Device& device, size_t bytes) {
  GRPOJIT_ASSIGN_OR_RETURN(jit::Memory memory, jit::Memory::allocate(device, bytes));
  return std::make_shared<jit::Memory>(std::move(memory));
}

absl::Status note_problem(ArgsRef args, const Plan& plan, Prepared& prepared) {
  head::Call call;
  GRPOJIT_RETURN_IF_ERROR(ops::describe_call(args, ops::Purpose::kPlan, call));
  prepared.problems.emplace_back(call.problem, plan.route());
  return absl::OkStatus();
}

Prepare forward_and_backward(const Vary& vary, const PlanOptions& options, int micro_batches) {
  return std::bind_front(prepare_both, vary, options, micro_batches);
}

Prepare products(int count, int tokens) {
  return floor_of([=](Workload& workload) { return workload.library_products(count, tokens); });
}

Prepare linear_loss(const Objective& objective, const PlanOptions& options) {
  return one_call(
      [=](const Workload& workload) {
        LinearGrpoLossArgs args = workload.linear_grpo_loss();
        args.objective = objective;
        return args;
      },
      options);
}

Prepare linear_forward(int tokens) {
  return one_call([=](const Workload& workload) { return workload.linear_logprobs(tokens); });
}

}  // namespace grpojit::tools
