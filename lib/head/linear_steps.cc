#include "lib/head/linear_steps.h"

#include "lib/head/entries.h"

namespace grpojit::head {

abi::RowList rows_to_multiply(Steps& steps, Products& products) {
  const bool may_skip = steps.call[tensor::kMask].data != nullptr || steps.problem.is_backward();
  return may_skip ? products.narrow(steps.live_rows()) : steps.live_rows();
}

void forward_all_rows(Steps& steps, Products& products) {
  Buffers& buffers = steps.buffers;
  const abi::Field scores = buffers.scores;
  const bool keeps = kernels::uses_wgmma(steps.dense_route) && scores.data != nullptr;
  for_each_part(dense_rows(steps, products, rows_to_multiply(steps, products)),
                steps.schedule.chunk_rows, [&](const abi::RowList& chunk, Turn /*turn*/) {
                  if (keeps) buffers.scores = from_row(scores, chunk.skip);
                  products.forward(chunk);
                });
  buffers.scores = scores;
  steps.apply_objective(steps.live_rows());
}

WeightShare weight_share(const Steps& steps, const abi::RowList& rows, const abi::RowList& chunk,
                         Slab slab, Turn turn) {
  const abi::Field destination = from_row(steps.call[tensor::kGradWeight], slab.first);
  return {.rows = rows,
          .chunk = chunk,
          .slab = slab,
          .turn = turn,
          .destination = destination,
          .sums = steps.problem.grad_weight_fp32 ? destination : steps.buffers.weight_sums,
          .add = !turn.first || steps.call.accumulate};
}

void parameter_gradients(Steps& steps, Products& products, const abi::RowList& rows,
                         const abi::RowList& chunk, Slab slab, Turn turn) {
  if (steps.problem.grad_weight)
    products.weight_product(weight_share(steps, rows, chunk, slab, turn));
  bias_gradient(steps, rows, slab, turn);
}

void bias_gradient(Steps& steps, const abi::RowList& rows, Slab slab, Turn turn) {
  if (!steps.problem.grad_bias) return;
  const Buffers& buffers = steps.buffers;
  abi::MatrixArgs args = steps.matrix_args(rows, logit_gradient(buffers),
                                           floats_at(buffers.bias_sums + slab.first), slab.columns);
  args.row_scales = buffers.selection.scales + rows.skip;
  args.add = !turn.first;
  steps.launch(kernels::kSumColumns, abi::ceil_div(slab.columns, abi::kColumnSumWidth), args);
}

}  // namespace grpojit::head
