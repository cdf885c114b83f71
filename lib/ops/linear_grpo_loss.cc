// The loss, its metrics and its gradients, from hidden states and the head.

#include "lib/ops/loss_arguments.h"

namespace grpojit::ops {
namespace {

void check_linear_grpo_loss(CallChecker& checker) {
  require_sequences(checker, tensor::kHidden);
  checker.take_head();
  take_loss(checker);
  checker.take_head_gradients();
}

}  // namespace

constexpr Descriptor kLinearGrpoLoss{
    .kind = {.id = Operation::kLinearGrpoLoss,
             .name = "linear_grpo_loss",
             .rows = OperationKind::Rows::kHidden,
             .task = OperationKind::Task::kLoss},
    .signature = kSignatureOf<LinearGrpoLossArgs>,
    .required = {tensor::kHidden, tensor::kWeight, tensor::kTokenIds, tensor::kAdvantages},
    .check = check_linear_grpo_loss,
    .plan = head::plan_linear,
    .families = head::token_families,
    .run = head::run_tokens};

}  // namespace grpojit::ops
