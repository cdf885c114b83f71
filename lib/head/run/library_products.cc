#include "lib/head/run/library_products.h"

#include "lib/head/plan/product_scratch.h"
#include "lib/head/run/extras.h"
#include "lib/head/sparse/entries.h"

namespace grpojit::head::library {
namespace {

void launch_over_logits(Steps& steps, const op::Kernel<abi::RowArgs>& kernel) {
  abi::RowArgs args = steps.row_args(steps.field(kScores), steps.field(kScores));
  args.rows = steps.rows;
  args.first_column = steps.slab.first;
  args.columns = steps.slab.columns;
  steps.launch_rows(kernel, args, steps.rows.limit);
}

}  // namespace

void multiply(Steps& steps, jit::Product product, gemm::ExactOperand hidden_states) {
  if (!steps.ok() || product.a.rows == 0) return;
  jit::Device& device = steps.device;
  const ProductScratch scratch =
      divide_product_scratch(steps.choices, device.info().target, steps.tables.product_scratch);
  product.allow_tf32 = steps.choices.allow_tf32;
  product.scratch = scratch.library.data;
  product.scratch_bytes = scratch.library.bytes;
  if (scratch.limbs.bytes == 0 || !gemm::repays_splitting(product))
    return steps.keep(device.multiply(product, steps.stream));
  const bool exact = steps.call.input().element == abi::Element::kBF16;
  steps.keep(gemm::multiply_by_limbs(product, exact ? hidden_states : gemm::ExactOperand::kNeither,
                                     scratch.limbs, steps.loaded(gemm::kLimbsFamily), device,
                                     steps.stream));
}

void logits_product(Steps& steps) {
  const int rows = steps.rows.limit;
  multiply(steps,
           {.a = matrix_of(steps.field(kInputs), rows, steps.problem.hidden),
            .b = steps.weight_slab(),
            .transpose_b = true,
            .out = matrix_of(steps.field(kScores), rows, steps.slab.columns),
            .bias = steps.problem.bias ? steps.tables.bias + steps.slab.first : nullptr},
           gemm::ExactOperand::kA);
}

void forward(Steps& steps) {
  steps.gather(steps.rows, steps.field(kInputs));
  logits_product(steps);
  launch_over_logits(steps, kernels::kRowStatistics);
  sum_extras(steps, steps.rows, steps.field(kScores));
  read_entry_logits(steps);
}

void differentiate(Steps& steps) { launch_over_logits(steps, kernels::kRowBackward); }

void forward_to_gradient(Steps& steps) {
  steps.gather(steps.rows, steps.field(kInputs));
  logits_product(steps);
  launch_over_logits(steps, kernels::kRowOnePass);
}

void recompute_gradient(Steps& steps) {
  logits_product(steps);
  differentiate(steps);
}

void pack_gradient(Steps& steps) {
  const abi::RowList& rows = steps.rows;
  abi::MatrixArgs scores = steps.matrix_args(rows, {}, steps.logit_gradient(), steps.problem.vocab);
  scores.source_rows = steps.tables.selection.source_rows;
  steps.launch(kernels::kMoveRows, rows.limit, scores);
  const abi::Field scaled_inputs = steps.field(kScaledInputs);
  if (scaled_inputs.data == nullptr) return;
  steps.launch(kernels::kClearPaddingRows, rows.limit, scores);
  steps.gather(rows, scaled_inputs, steps.row_scales());
}

void hidden_product(Steps& steps) {
  if (steps.staircase_is_done) return;
  const int rows = steps.rows.limit;
  const Turn turn = steps.next_hidden_turn();
  multiply(steps, {.a = matrix_of(steps.logit_gradient(), rows, steps.slab.columns),
                   .b = steps.weight_slab(),
                   .out = matrix_of(steps.field(kHiddenSums), rows, steps.problem.hidden),
                   .add = !turn.first});
  if (turn.last) scatter_hidden_sums(steps, steps.rows, steps.row_scales());
}

void scatter_hidden_sums(Steps& steps, const abi::RowList& rows, const float* scales) {
  abi::MatrixArgs scatter =
      steps.matrix_args(rows, steps.field(kHiddenSums), steps.grad_input, steps.problem.hidden);
  scatter.row_scales = scales;
  steps.launch(kernels::kScatterRows, rows.limit, scatter);
}

void write_weight_gradient(Steps& steps,
                           absl::FunctionRef<void(const abi::Field&, const float*)> write) {
  const WeightShare share = weight_share(steps);
  const abi::Field& out = steps.turn.first && steps.turn.last ? share.destination : share.sums;
  const bool normalised = normalises_rows(steps.problem, steps.device.info().target);
  write(out, normalised ? steps.tables.batch.summary->product_scalars : nullptr);
  if (steps.turn.last && out.data != share.destination.data)
    steps.convert(out, share.destination, steps.slab.columns, steps.problem.hidden);
}

void weight_product(Steps& steps) {
  if (steps.staircase_is_done) return;
  const int rows = steps.rows.limit;
  const int columns = steps.slab.columns;
  const int hidden = steps.problem.hidden;
  const bool add = weight_share(steps).add;
  write_weight_gradient(steps, [&](const abi::Field& out, const float* scalars) {
    if (rows == 0 && !add) steps.convert({}, out, columns, hidden);
    multiply(steps,
             {.a = matrix_of(steps.logit_gradient(), rows, columns),
              .transpose_a = true,
              .b = matrix_of(steps.field(kScaledInputs), rows, hidden),
              .out = matrix_of(out, columns, hidden),
              .add = add,
              .scalars = scalars},
             gemm::ExactOperand::kB);
  });
}

}  // namespace grpojit::head::library
