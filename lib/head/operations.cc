// The log-probs, their backward and the loss, each from logits and from hidden states.

#include "lib/head/families.h"
#include "lib/head/loss_arguments.h"
#include "lib/head/plan/token_steps.h"
#include "lib/head/prewarm.h"

namespace grpojit::head {
namespace {

using enum OperationKind::Rows;
using enum OperationKind::Task;

template <const OperationKind& kKind>
op::CheckedCall check(const op::Descriptor& self, const Arguments& args, op::Purpose purpose) {
  auto call = std::make_unique<Call>();
  Problem& problem = call->problem;
  problem.kind = &kKind;
  CallChecker checker(self, args, purpose, *call);
  if (problem.is_loss()) require_sequences(checker, call->input_id());
  problem.is_linear() ? checker.take_head() : checker.take_logits();
  if (problem.is_loss()) take_loss(checker);
  if (kKind.task != kForward)
    problem.is_linear() ? checker.take_head_gradients() : checker.take_logit_gradient();
  if (problem.is_linear() && problem.is_backward() && !problem.has_gradient())
    checker.fail(invalid("grad_hidden, grad_weight and grad_bias are all missing"));
  if (problem.is_linear() && !problem.is_loss()) checker.take_saved_state();
  GRPOJIT_RETURN_IF_ERROR(checker.status());
  return call;
}

constexpr OperationKind kind(const char* name, OperationKind::Rows rows, OperationKind::Task task) {
  return {name, rows, task, token_families, list_token_steps};
}

template <const OperationKind& kKind, typename Args>
constexpr op::Descriptor describe(TensorSet required) {
  return {kKind.name, op::kSignatureOf<Args>, required, check<kKind>, prewarm<kKind>};
}

}  // namespace

constexpr OperationKind kLogprobsKind = kind("logprobs", kLogits, kForward);
constexpr OperationKind kLogprobsBackwardKind = kind("logprobs_backward", kLogits, kBackward);
constexpr OperationKind kGrpoLossKind = kind("grpo_loss", kLogits, kLoss);
constexpr OperationKind kLinearLogprobsKind = kind("linear_logprobs", kHidden, kForward);
constexpr OperationKind kLinearLogprobsBackwardKind =
    kind("linear_logprobs_backward", kHidden, kBackward);
constexpr OperationKind kLinearGrpoLossKind = kind("linear_grpo_loss", kHidden, kLoss);

extern constexpr op::Descriptor kLogprobs =
    describe<kLogprobsKind, LogprobsArgs>({tensor::kLogits, tensor::kTokenIds});
extern constexpr op::Descriptor kLogprobsBackward =
    describe<kLogprobsBackwardKind, LogprobsBackwardArgs>(
        {tensor::kLogits, tensor::kTokenIds, tensor::kGradLogits});
extern constexpr op::Descriptor kGrpoLoss = describe<kGrpoLossKind, GrpoLossArgs>(
    {tensor::kLogits, tensor::kTokenIds, tensor::kAdvantages});
extern constexpr op::Descriptor kLinearLogprobs = describe<kLinearLogprobsKind, LinearLogprobsArgs>(
    {tensor::kHidden, tensor::kWeight, tensor::kTokenIds});
extern constexpr op::Descriptor kLinearLogprobsBackward =
    describe<kLinearLogprobsBackwardKind, LinearLogprobsBackwardArgs>(
        {tensor::kHidden, tensor::kWeight, tensor::kTokenIds});
extern constexpr op::Descriptor kLinearGrpoLoss = describe<kLinearGrpoLossKind, LinearGrpoLossArgs>(
    {tensor::kHidden, tensor::kWeight, tensor::kTokenIds, tensor::kAdvantages});

}  // namespace grpojit::head
