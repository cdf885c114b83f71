// The loss, its metrics and its gradient, from logits.

#include "lib/ops/loss_arguments.h"

namespace grpojit::ops {
namespace {

void check_grpo_loss(CallChecker& checker) {
  require_sequences(checker, tensor::kLogits);
  checker.take_logits();
  take_loss(checker);
  checker.take_logit_gradient();
}

}  // namespace

constexpr Descriptor kGrpoLoss{
    .kind = {.id = Operation::kGrpoLoss,
             .name = "grpo_loss",
             .rows = OperationKind::Rows::kLogits,
             .task = OperationKind::Task::kLoss},
    .signature = kSignatureOf<GrpoLossArgs>,
    .required = {tensor::kLogits, tensor::kTokenIds, tensor::kAdvantages},
    .check = check_grpo_loss,
    .plan = head::plan_direct,
    .families = head::token_families,
    .run = head::run_tokens};

}  // namespace grpojit::ops
