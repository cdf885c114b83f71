// Each token's log-prob and entropy, from logits.

#include "lib/ops/call_checker.h"

namespace grpojit::ops {
namespace {

void check_logprobs(CallChecker& checker) { checker.take_logits(); }

}  // namespace

constexpr Descriptor kLogprobs{.kind = {.id = Operation::kLogprobs,
                                        .name = "logprobs",
                                        .rows = OperationKind::Rows::kLogits,
                                        .task = OperationKind::Task::kForward},
                               .signature = kSignatureOf<LogprobsArgs>,
                               .required = {tensor::kLogits, tensor::kTokenIds},
                               .check = check_logprobs,
                               .plan = head::plan_direct,
                               .families = head::token_families,
                               .run = head::run_tokens};

}  // namespace grpojit::ops
