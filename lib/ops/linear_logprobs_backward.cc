// The gradients of the hidden states and the head, for any upstream gradients of `linear_logprobs`.

#include "lib/ops/call_checker.h"

namespace grpojit::ops {
namespace {

void check_linear_logprobs_backward(CallChecker& checker) {
  checker.take_head();
  checker.take_head_gradients();
  if (!checker.call.problem.has_gradient())
    checker.fail(invalid("grad_hidden, grad_weight and grad_bias are all missing"));
  checker.take_saved_state();
}

}  // namespace

constexpr Descriptor kLinearLogprobsBackward{
    .kind = {.id = Operation::kLinearLogprobsBackward,
             .name = "linear_logprobs_backward",
             .rows = OperationKind::Rows::kHidden,
             .task = OperationKind::Task::kBackward},
    .signature = kSignatureOf<LinearLogprobsBackwardArgs>,
    .required = {tensor::kHidden, tensor::kWeight, tensor::kTokenIds},
    .check = check_linear_logprobs_backward,
    .plan = head::plan_linear,
    .families = head::token_families,
    .run = head::run_tokens};

}  // namespace grpojit::ops
