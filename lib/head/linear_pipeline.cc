#include "lib/head/linear_pipeline.h"

#include <algorithm>

#include "lib/head/entries.h"

namespace grpojit::head {
namespace {

// Calls `visit(first, count, turn)` for each part of `total`, and once if that is 0, since even no
// rows have a gradient to write.
template <typename Visit>
void for_each_part(int total, int most, Visit visit) {
  int first = 0;
  do {
    const int count = std::min(most, total - first);
    visit(first, count, Turn{.first = first == 0, .last = first + count == total});
    first += count;
  } while (first < total);
}

template <typename Visit>
void for_each_part(const abi::RowList& rows, int most, Visit visit) {
  for_each_part(rows.limit, most,
                [&](int first, int count, Turn turn) { visit(part_of(rows, first, count), turn); });
}

abi::Field floats_at(float* data) { return {.data = reinterpret_cast<char*>(data)}; }

class LinearPipeline {
 public:
  LinearPipeline(Steps& steps, Products& products)
      : steps_(steps),
        products_(products),
        call_(steps.call),
        problem_(steps.problem),
        buffers_(steps.buffers),
        schedule_(steps.schedule) {}

  void run(Saved saved) {
    if (problem_.bias)
      steps_.convert(call_[tensor::kBias], floats_at(buffers_.bias), 1, problem_.vocab);
    if (!problem_.has_gradient() || schedule_.route == Route::kSparse) return forward_everything();
    if (kernels::is_lean(schedule_.route)) {
      if (saved == Saved::kNothing) forward_everything();
      backward_by_slabs();
    } else {
      for_each_chunk([&](const abi::RowList& chunk, Turn turn) { run_chunk(chunk, turn, saved); });
    }
    if (problem_.grad_input) {
      steps_.launch(kernels::kClearInactiveRows, call_.shape.tokens,
                    steps_.matrix_args({}, {}, steps_.grad_input, problem_.hidden));
    }
    if (problem_.grad_bias) {
      steps_.convert(floats_at(buffers_.bias_sums), call_[tensor::kGradBias], 1, problem_.vocab,
                     call_.accumulate);
    }
  }

 private:
  abi::RowList live_rows() {
    const bool may_skip = call_[tensor::kMask].data != nullptr || problem_.is_backward();
    return may_skip ? products_.narrow(steps_.live_rows()) : steps_.live_rows();
  }

  template <typename Visit>
  void for_each_chunk(Visit visit) {
    if (buffers_.chunk_starts == nullptr)
      return for_each_part(live_rows(), schedule_.chunk_rows, visit);
    const int count = chunk_count(problem_, call_.shape, schedule_);
    abi::RowList chunk = part_of(steps_.live_rows(), 0, schedule_.chunk_rows);
    for (int i = 0; i < count; ++i) {
      chunk.bounds = buffers_.chunk_starts + i;
      visit(products_.narrow(chunk), Turn{.first = i == 0, .last = i + 1 == count});
    }
  }

  void gather(const abi::RowList& rows, const abi::Field& destination, bool scaled) {
    abi::MatrixArgs args = steps_.matrix_args(rows, call_.input(), destination, problem_.hidden);
    if (scaled) {
      args.row_scales = buffers_.selection.scales + rows.skip;
      args.common_scale = buffers_.batch.summary->product_scalars;
    }
    steps_.launch(kernels::kGatherRows, rows.limit, args);
  }

  void forward_everything() {
    for_each_part(live_rows(), schedule_.chunk_rows, [&](const abi::RowList& chunk, Turn /*turn*/) {
      gather(chunk, buffers_.inputs, false);
      products_.forward(chunk);
    });
    steps_.apply_objective(steps_.live_rows());
  }

  void run_chunk(const abi::RowList& chunk, Turn turn, Saved saved) {
    bool differentiated = false;
    if (saved != Saved::kScores) {
      gather(chunk, buffers_.inputs, false);
      differentiated = products_.forward_to_coefficients(chunk);
    }
    differentiate_entries(steps_, chunk);
    if (!differentiated) products_.differentiate_in_place(chunk);

    // Filling the holes that rows with no gradient leave costs far less than their products.
    const abi::RowList selected = steps_.select_active(chunk);
    abi::MatrixArgs scores =
        steps_.matrix_args(selected, {}, logit_gradient(buffers_), problem_.vocab);
    scores.source_rows = buffers_.selection.source_rows;
    steps_.launch(kernels::kMoveRows, selected.limit, scores);
    const abi::RowList active = scores.rows = products_.narrow(selected);
    products_.differentiate_packed(active);

    const Slab all{.columns = problem_.vocab};
    patch_entries(steps_, active, logit_gradient(buffers_), all);
    if (problem_.grad_input) products_.hidden_product(active, all, {});
    if (problem_.grad_weight) {
      steps_.launch(kernels::kClearPaddingRows, active.limit, scores);
      gather(active, buffers_.scaled_inputs, true);
    }
    parameter_gradients(active, chunk, all, turn);
  }

  void parameter_gradients(const abi::RowList& rows, const abi::RowList& chunk, Slab slab,
                           Turn turn) {
    if (problem_.grad_weight) {
      const abi::Field destination = from_row(call_[tensor::kGradWeight], slab.first);
      products_.weight_product(
          {.rows = rows,
           .chunk = chunk,
           .slab = slab,
           .turn = turn,
           .destination = destination,
           .sums = problem_.grad_weight_fp32 ? destination : buffers_.weight_sums,
           .add = !turn.first || call_.accumulate});
    }
    if (!problem_.grad_bias) return;
    abi::MatrixArgs args = steps_.matrix_args(
        rows, logit_gradient(buffers_), floats_at(buffers_.bias_sums + slab.first), slab.columns);
    args.row_scales = buffers_.selection.scales + rows.skip;
    args.add = !turn.first;
    steps_.launch(kernels::kSumColumns, abi::ceil_div(slab.columns, abi::kColumnSumWidth), args);
  }

  void load_for_slabs(const abi::RowList& rows) {
    gather(rows, buffers_.backward_inputs, false);
    if (buffers_.scaled_inputs.data != buffers_.backward_inputs.data)
      gather(rows, buffers_.scaled_inputs, true);
    products_.begin_slabs(rows);
  }

  void recompute_gradient(const abi::RowList& rows, Slab slab) {
    products_.recompute_gradient(rows, slab);
    patch_entries(steps_, rows, logit_gradient(buffers_), slab);
  }

  template <typename Visit>
  void for_each_slab(Visit visit) {
    for_each_part(problem_.vocab, schedule_.slab_columns, [&](int first, int count, Turn turn) {
      visit(Slab{.first = first, .columns = count}, turn);
    });
  }

  // With all rows at once, one sweep serves both gradients. Otherwise each has a sweep of its own,
  // so that only one part of one gradient is ever held in fp32.
  void backward_by_slabs() {
    differentiate_entries(steps_, steps_.live_rows());
    const abi::RowList active = products_.narrow(steps_.select_active(steps_.live_rows()));
    const bool one_sweep = active.limit <= schedule_.slab_rows;
    if (one_sweep || problem_.grad_input) {
      for_each_part(active, schedule_.slab_rows, [&](const abi::RowList& rows, Turn /*turn*/) {
        load_for_slabs(rows);
        for_each_slab([&](Slab slab, Turn turn) {
          recompute_gradient(rows, slab);
          if (problem_.grad_input) products_.hidden_product(rows, slab, turn);
          if (one_sweep) parameter_gradients(rows, rows, slab, {});
        });
      });
    }
    if (one_sweep || !(problem_.grad_weight || problem_.grad_bias)) return;
    for_each_slab([&](Slab slab, Turn /*turn*/) {
      for_each_part(active, schedule_.slab_rows, [&](const abi::RowList& rows, Turn turn) {
        load_for_slabs(rows);
        recompute_gradient(rows, slab);
        parameter_gradients(rows, rows, slab, turn);
      });
    });
  }

  Steps& steps_;
  Products& products_;
  const Call& call_;
  const Problem& problem_;
  const Buffers& buffers_;
  const Schedule& schedule_;
};

}  // namespace

void run_products(Steps& steps, Products& products, Saved saved) {
  LinearPipeline(steps, products).run(saved);
}

}  // namespace grpojit::head
