// The gradient of the logits, for any upstream gradients of `logprobs`.

#include "lib/ops/call_checker.h"

namespace grpojit::ops {
namespace {

void check_logprobs_backward(CallChecker& checker) {
  checker.take_logits();
  checker.take_logit_gradient();
}

}  // namespace

constexpr Descriptor kLogprobsBackward{
    .kind = {.id = Operation::kLogprobsBackward,
             .name = "logprobs_backward",
             .rows = OperationKind::Rows::kLogits,
             .task = OperationKind::Task::kBackward},
    .signature = kSignatureOf<LogprobsBackwardArgs>,
    .required = {tensor::kLogits, tensor::kTokenIds, tensor::kGradLogits},
    .check = check_logprobs_backward,
    .plan = head::plan_direct,
    .families = head::token_families,
    .run = head::run_tokens};

}  // namespace grpojit::ops
