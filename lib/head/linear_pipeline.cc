#include "lib/head/linear_pipeline.h"

#include "lib/head/entries.h"
#include "lib/head/lean_route.h"
#include "lib/head/linear_steps.h"
#include "lib/head/staircase.h"

namespace grpojit::head {
namespace {

// Takes a chunk to its coefficients, and returns its rows that have a gradient. Filling the holes
// that the others leave costs far less than their GEMMs.
abi::RowList find_active_rows(Steps& steps, Products& products, const abi::RowList& chunk,
                              Saved saved) {
  if (merges_chunk_objective(steps.problem, steps.schedule.route)) {
    products.forward(chunk);
    return steps.apply_objective_and_select(chunk);
  }
  if (steps.schedule.sparse_entries > 0) {
    const abi::RowList dense = dense_rows(steps, products, chunk);
    products.forward(dense);
    steps.apply_objective(chunk);
    differentiate_entries(steps, chunk);
    products.differentiate_in_place(dense);
    return steps.select_active(dense);
  }
  const bool differentiated = saved != Saved::kScores && products.forward_to_coefficients(chunk);
  differentiate_entries(steps, chunk);
  if (!differentiated) products.differentiate_in_place(chunk);
  return steps.select_active(chunk);
}

// Takes one chunk of rows through all three GEMMs.
void run_chunk(Steps& steps, Products& products, const abi::RowList& chunk, Turn turn,
               Saved saved) {
  const Slab all{.columns = steps.problem.vocab};
  const abi::RowList active = products.narrow(find_active_rows(steps, products, chunk, saved));
  products.pack_gradient(active, chunk, turn);
  patch_entries(steps, active, logit_gradient(steps.buffers), all);
  if (run_staircase(steps, products, active, chunk, turn))
    return bias_gradient(steps, active, all, turn);
  if (steps.problem.grad_input) products.hidden_product(active, all, {});
  parameter_gradients(steps, products, active, chunk, all, turn);
}

}  // namespace

void run_products(Steps& steps, Products& products, Saved saved) {
  const Call& call = steps.call;
  const Problem& problem = steps.problem;
  if (problem.bias)
    steps.convert(call[tensor::kBias], floats_at(steps.buffers.bias), 1, problem.vocab);
  if (!problem.has_gradient()) return forward_all_rows(steps, products);
  if (kernels::is_lean(steps.dense_route)) {
    run_lean_route(steps, products, saved);
  } else {
    for_each_chunk(steps, products, steps.schedule, [&](const abi::RowList& chunk, Turn turn) {
      run_chunk(steps, products, chunk, turn, saved);
    });
  }
  if (problem.grad_input && !steps.inactive_rows_are_clear && steps.schedule.sparse_entries == 0) {
    steps.launch(kernels::kClearInactiveRows, call.shape.tokens,
                 steps.matrix_args({}, {}, steps.grad_input, problem.hidden));
  }
  if (problem.grad_bias) {
    steps.convert(floats_at(steps.buffers.bias_sums), call[tensor::kGradBias], 1, problem.vocab,
                  call.accumulate);
  }
}

}  // namespace grpojit::head
