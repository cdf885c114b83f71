#include "lib/head/run/shard_gradients.h"

namespace grpojit::head {
namespace {

// An empty source stands for zeros.
void spread(Steps& steps, const abi::Field& source, const abi::Field& destination, int columns) {
  if (columns > 0)
    steps.launch(kernels::kSpreadRows, steps.call.shape.tokens,
                 steps.matrix_args({}, source, destination, columns));
}

}  // namespace

void finish_shard_gradients(Steps& steps) {
  const Call& call = steps.call;
  const abi::Field& grad_input = call.grad_input();
  const Problem& problem = steps.problem;
  const Shard& shard = call.shard;
  if (!problem.is_linear()) {
    if (problem.grad_input && call.shape.tokens > 0)
      spread(steps, {}, from_column(grad_input, shard.columns), shard.padding);
    return;
  }
  if (shard.padding > 0 && !call.accumulate) {
    if (problem.grad_weight)
      steps.convert({}, from_row(call[tensor::kGradWeight], shard.columns), shard.padding,
                    problem.hidden);
    if (problem.grad_bias)
      steps.convert({}, from_column(call[tensor::kGradBias], shard.columns), 1, shard.padding);
  }
  if (problem.grad_input && shard.columns == 0) spread(steps, {}, steps.grad_input, problem.hidden);
  if (!problem.sums_grad_hidden) return;
  steps.all_reduce(steps.tables.partial_grad_hidden.data,
                   size_t{1} * call.shape.tokens * problem.hidden);
  spread(steps, steps.tables.partial_grad_hidden, grad_input, problem.hidden);
}

}  // namespace grpojit::head
