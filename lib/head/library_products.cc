#include "lib/head/library_products.h"

#include "lib/head/entries.h"
#include "lib/head/extras.h"
#include "lib/head/product_scratch.h"

namespace grpojit::head {

std::vector<int> LibraryProducts::read_back(const int* numbers, int count) {
  std::vector<int> copy(count);
  if (!steps_.ok()) return copy;
  steps_.keep(steps_.device.copy(copy.data(), numbers, count * sizeof(int), steps_.stream));
  steps_.keep(steps_.device.synchronize(steps_.stream));
  return copy;
}

// The library needs row counts on the host. A capture cannot wait for one, so it runs dense.
abi::RowList LibraryProducts::narrow(const abi::RowList& rows) {
  if (!steps_.ok() || steps_.device.is_capturing(steps_.stream)) return rows;
  const std::vector<int> bounds = read_back(rows.bounds, 2);
  abi::RowList on_host = rows;
  on_host.bounds = bounds.data();
  return part_of(rows, 0, on_host.count());
}

void LibraryProducts::multiply(jit::Product product, ExactOperand hidden_states) {
  if (!steps_.ok() || product.a.rows == 0) return;
  jit::Device& device = steps_.device;
  const ProductScratch scratch =
      divide_product_scratch(steps_.call, device.info().target, steps_.schedule, steps_.buffers);
  product.allow_tf32 = steps_.call.allow_tf32;
  product.scratch = scratch.library.data;
  product.scratch_bytes = scratch.library.bytes;
  if (scratch.terms.bytes == 0 || !repays_splitting(product))
    return steps_.keep(device.multiply(product, steps_.stream));
  const bool exact = steps_.call.input().element == abi::Element::kBF16;
  steps_.keep(multiply_by_terms(product, exact ? hidden_states : ExactOperand::kNeither,
                                scratch.terms, steps_.kernels[kernels::Family::kTerms], device,
                                steps_.stream));
}

void LibraryProducts::logits_product(const abi::Field& inputs, const abi::Field& logits, int rows,
                                     Slab slab) {
  multiply({.a = matrix_of(inputs, rows, steps_.problem.hidden),
            .b = weight_slab(steps_.call, slab),
            .transpose_b = true,
            .out = matrix_of(logits, rows, slab.columns),
            .bias = steps_.problem.bias ? steps_.buffers.bias + slab.first : nullptr},
           ExactOperand::kA);
}

abi::RowArgs LibraryProducts::row_args(const abi::RowList& rows, const abi::Field& logits) const {
  abi::RowArgs args = steps_.row_args(logits, logits);
  args.rows = rows;
  return args;
}

void LibraryProducts::forward(const abi::RowList& rows) {
  const Buffers& buffers = steps_.buffers;
  steps_.gather(rows, buffers.inputs, /*scaled=*/false);
  logits_product(buffers.inputs, buffers.scores, rows.limit, {.columns = steps_.problem.vocab});
  steps_.launch_rows(kernels::kRowStatistics, row_args(rows, buffers.scores), rows.limit);
  sum_extras(steps_, rows, buffers.scores);
  read_entry_logits(steps_, rows, buffers.scores);
}

bool LibraryProducts::forward_to_coefficients(const abi::RowList& rows) {
  if (!steps_.problem.is_one_pass()) {
    forward(rows);
    steps_.apply_objective(rows);
    return false;
  }
  const Buffers& buffers = steps_.buffers;
  steps_.gather(rows, buffers.inputs, /*scaled=*/false);
  logits_product(buffers.inputs, buffers.scores, rows.limit, {.columns = steps_.problem.vocab});
  steps_.launch_rows(kernels::kRowOnePass, row_args(rows, buffers.scores), rows.limit);
  return true;
}

void LibraryProducts::differentiate_in_place(const abi::RowList& rows) {
  steps_.launch_rows(kernels::kRowBackward, row_args(rows, steps_.buffers.scores), rows.limit);
}

void LibraryProducts::pack_gradient(const abi::RowList& active, const abi::RowList& /*chunk*/,
                                    Turn /*turn*/) {
  const Buffers& buffers = steps_.buffers;
  abi::MatrixArgs scores =
      steps_.matrix_args(active, {}, logit_gradient(buffers), steps_.problem.vocab);
  scores.source_rows = buffers.selection.source_rows;
  steps_.launch(kernels::kMoveRows, active.limit, scores);
  if (!steps_.problem.grad_weight) return;
  steps_.launch(kernels::kClearPaddingRows, active.limit, scores);
  steps_.gather(active, buffers.scaled_inputs, /*scaled=*/true);
}

void LibraryProducts::recompute_gradient(const abi::RowList& rows, Slab slab) {
  const Buffers& buffers = steps_.buffers;
  logits_product(buffers.backward_inputs, buffers.backward_scores, rows.limit, slab);
  abi::RowArgs args = row_args(rows, buffers.backward_scores);
  args.first_column = slab.first;
  args.columns = slab.columns;
  steps_.launch_rows(kernels::kRowBackward, args, rows.limit);
}

void LibraryProducts::hidden_product(const abi::RowList& rows, Slab slab, Turn turn) {
  const Buffers& buffers = steps_.buffers;
  const int hidden = steps_.problem.hidden;
  multiply({.a = matrix_of(logit_gradient(buffers), rows.limit, slab.columns),
            .b = weight_slab(steps_.call, slab),
            .out = matrix_of(buffers.hidden_sums, rows.limit, hidden),
            .add = !turn.first});
  if (turn.last) scatter_hidden_sums(rows, buffers.selection.scales + rows.skip);
}

void LibraryProducts::scatter_hidden_sums(const abi::RowList& rows, const float* scales) {
  abi::MatrixArgs scatter = steps_.matrix_args(rows, steps_.buffers.hidden_sums, steps_.grad_input,
                                               steps_.problem.hidden);
  scatter.row_scales = scales;
  steps_.launch(kernels::kScatterRows, rows.limit, scatter);
}

void LibraryProducts::write_weight_gradient(const WeightShare& share, WeightWriter write) {
  const abi::Field& out = share.turn.first && share.turn.last ? share.destination : share.sums;
  const bool normalised = normalises_rows(steps_.problem, steps_.device.info().target);
  write(out, normalised ? steps_.buffers.batch.summary->product_scalars : nullptr);
  if (share.turn.last && out.data != share.destination.data)
    steps_.convert(out, share.destination, share.slab.columns, steps_.problem.hidden);
}

void LibraryProducts::weight_product(const WeightShare& share) {
  const Buffers& buffers = steps_.buffers;
  const int hidden = steps_.problem.hidden;
  const int rows = share.rows.limit;
  write_weight_gradient(share, [&](const abi::Field& out, const float* scalars) {
    if (rows == 0 && !share.add) steps_.convert({}, out, share.slab.columns, hidden);
    multiply({.a = matrix_of(logit_gradient(buffers), rows, share.slab.columns),
              .transpose_a = true,
              .b = matrix_of(buffers.scaled_inputs, rows, hidden),
              .out = matrix_of(out, share.slab.columns, hidden),
              .add = share.add,
              .scalars = scalars},
             ExactOperand::kB);
  });
}

}  // namespace grpojit::head
