// Each token's log-prob and entropy, from hidden states and the head.

#include "lib/ops/call_checker.h"

namespace grpojit::ops {
namespace {

void check_linear_logprobs(CallChecker& checker) {
  checker.take_head();
  checker.take_saved_state();
}

}  // namespace

constexpr Descriptor kLinearLogprobs{
    .kind = {.id = Operation::kLinearLogprobs,
             .name = "linear_logprobs",
             .rows = OperationKind::Rows::kHidden,
             .task = OperationKind::Task::kForward},
    .signature = kSignatureOf<LinearLogprobsArgs>,
    .required = {tensor::kHidden, tensor::kWeight, tensor::kTokenIds},
    .check = check_linear_logprobs,
    .plan = head::plan_linear,
    .families = head::token_families,
    .run = head::run_tokens};

}  // namespace grpojit::ops
