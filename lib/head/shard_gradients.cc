#include "lib/head/shard_gradients.h"

#include "lib/head/products.h"

namespace grpojit::ops {
namespace {

abi::Field from_column(abi::Field field, int column) {
  field.data += int64_t{column} * abi::element_bytes(field.element);
  return field;
}

// An empty source stands for zeros.
void spread(Steps& steps, const abi::Field& source, const abi::Field& destination, int columns) {
  if (columns > 0)
    steps.launch(kernels::kSpreadRows, steps.call.shape.tokens,
                 steps.matrix_args({}, source, destination, columns));
}

}  // namespace

Call with_hidden_term(const Call& call, const Buffers& buffers) {
  Call redirected = call;
  redirected.grad_input = buffers.hidden_term;
  if (call.offsets.data == nullptr)
    redirected.grad_input.sequence_stride =
        call.shape.longest * buffers.hidden_term.position_stride;
  return redirected;
}

void finish_shard_gradients(Steps& steps, const abi::Field& grad_input) {
  const Call& call = steps.call;
  const Problem& problem = steps.problem;
  const Shard& shard = call.shard;
  if (!problem.is_linear()) {
    if (problem.grad_input && call.shape.tokens > 0)
      spread(steps, {}, from_column(grad_input, shard.columns), shard.padding);
    return;
  }
  if (shard.padding > 0 && !call.accumulate) {
    if (problem.grad_weight)
      steps.convert({}, from_row(call.grad_weight, shard.columns), shard.padding, problem.hidden);
    if (problem.grad_bias)
      steps.convert({}, from_column(call.grad_bias, shard.columns), 1, shard.padding);
  }
  if (problem.grad_input && shard.columns == 0) spread(steps, {}, call.grad_input, problem.hidden);
  if (!problem.sums_grad_hidden) return;
  steps.all_reduce(steps.buffers.hidden_term.data, size_t{1} * call.shape.tokens * problem.hidden);
  spread(steps, steps.buffers.hidden_term, grad_input, problem.hidden);
}

}  // namespace grpojit::ops
