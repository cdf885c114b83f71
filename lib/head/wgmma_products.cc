#include "lib/head/wgmma_products.h"

#include <algorithm>

namespace grpojit::head {
namespace {

using abi::ceil_div;

constexpr int kMostUnpacedRows = 2048;

}  // namespace

abi::ScoreRowArgs WgmmaProducts::row_args(const abi::RowList& rows) const {
  const Buffers& buffers = steps_.buffers;
  return {.batch = buffers.dense_batch(),
          .rows = rows,
          .hidden_states = steps_.call.input(),
          .inputs = buffers.inputs,
          .weight = steps_.call[tensor::kWeight],
          .scores = buffers.scores,
          .bias = buffers.bias,
          .anchors = buffers.anchors,
          .sums = buffers.sums,
          .block_extras = buffers.block_extras,
          .extras = buffers.extras,
          .gradients = buffers.row_gradients,
          .row_scales = buffers.selection.scales,
          .best_others = buffers.best_others,
          .split = buffers.split,
          .transform = steps_.call.transform,
          .outputs = steps_.dense_outputs(),
          .vocab = steps_.problem.vocab,
          .whole_vocab = steps_.call.shard.whole_vocab,
          .stored_columns = buffers.kept_columns,
          .hidden = steps_.problem.hidden,
          .sharded = steps_.problem.sharded};
}

abi::ProductArgs WgmmaProducts::product_args(const abi::RowList& rows, Slab slab,
                                             const jit::Matrix& a, const jit::Matrix& b) {
  const Buffers& buffers = steps_.buffers;
  abi::ProductArgs args{.rows = rows,
                        .columns = slab.columns,
                        .first_column = slab.first,
                        .hidden = steps_.problem.hidden,
                        .transform = steps_.call.transform,
                        .bias = buffers.bias,
                        .anchors = buffers.anchors,
                        .sums = buffers.sums,
                        .block_extras = buffers.block_extras,
                        .extras = buffers.extras,
                        .gradients = buffers.row_gradients,
                        .tokens = buffers.batch.tokens,
                        .enabled = exact_enabled_};
  if (rows.limit == 0) return args;
  steps_.keep(steps_.device.encode_tensor_map(a, abi::kBoxSide, args.a));
  steps_.keep(steps_.device.encode_tensor_map(b, abi::kBoxSide, args.b));
  return args;
}

void WgmmaProducts::store_through_tma(const jit::Matrix& out, abi::ProductArgs& args) {
  args.store = true;
  if (out.rows > 0) steps_.keep(steps_.device.encode_tensor_map(out, abi::kStoreBoxRows, args.out));
}

void WgmmaProducts::sum_into(const abi::Field& sums, int rows, abi::ProductArgs& args) {
  args.partial = sums;
  args.has_partial_out = args.finish != abi::Finish::kAlways && rows > 0 &&
                         holds_whole_packs(sums, abi::Element::kF32);
  if (!args.has_partial_out) return;
  steps_.keep(steps_.device.encode_tensor_map(matrix_of(sums, rows, steps_.problem.hidden),
                                              abi::kStoreBoxRows, args.partial_out));
}

void WgmmaProducts::launch(const kernels::Kernel<abi::ProductArgs>& kernel, int m, int n,
                           abi::ProductArgs& args) {
  const kernels::Config& config = steps_.kernels[kernel.family].config;
  // With one row of tiles, the second block of each pair would be idle.
  const int cluster = m > config.tile_rows ? config.cluster : 1;
  const int64_t stacks =
      int64_t{ceil_div(m, config.tile_rows * cluster)} * ceil_div(n, config.tile_columns);
  args.group = config.group;
  // One stack of tiles shares nothing large.
  args.pace = m > config.tile_rows * cluster ? config.pace : 0;
  // Clusters in step would all add their short tiles to the sums at once, and wait for memory.
  if (kernel.family == kernels::Family::kWeightGradient && args.has_partial_out &&
      args.rows.limit <= kMostUnpacedRows)
    args.pace = 0;
  args.scheduler = &steps_.buffers.batch.summary->scheduler;
  const int most = steps_.device.info().multiprocessors / cluster;
  // Only the device knows how many rows there are, and so how the tiles will be split.
  const bool may_split = args.split.tiles > 0 && stacks > 0;
  steps_.launch(kernel, (may_split ? most : std::min<int64_t>(stacks, most)) * cluster, args,
                cluster);
}

void WgmmaProducts::forward(const abi::RowList& rows) {
  const Buffers& buffers = steps_.buffers;
  const Slab all{.columns = steps_.problem.vocab};
  const abi::ScoreRowArgs by_row = row_args(rows);
  const int row_blocks = ceil_div(rows.limit, abi::kScoreRowsPerBlock);
  steps_.launch(kernels::kAnchorRows, row_blocks, by_row);
  abi::ProductArgs args = product_args(
      rows, all,
      matrix_of(buffers.inputs, abi::round_up(rows.limit, abi::kBoxSide), steps_.problem.hidden),
      weight_slab(steps_.call, all));
  if (buffers.scores.data != nullptr)
    store_through_tma(matrix_of(buffers.scores, rows.limit, buffers.kept_columns), args);
  args.stored_columns = buffers.kept_columns;
  launch(kernels::kScores, rows.limit, all.columns, args);
  steps_.launch(kernels::kFinishRows, row_blocks, by_row);
  if (steps_.problem.extras.any())
    steps_.launch_threads(kernels::kSumBlockExtras, rows.limit, by_row);
}

bool WgmmaProducts::forward_to_coefficients(const abi::RowList& rows) {
  forward(rows);
  steps_.apply_objective(rows);
  return false;
}

void WgmmaProducts::pack_gradient(const abi::RowList& active, const abi::RowList& chunk,
                                  Turn turn) {
  const Problem& problem = steps_.problem;
  abi::ScoreRowArgs args = row_args(active);
  args.chunk = chunk;
  args.source_rows = steps_.buffers.selection.source_rows;
  args.always_rewrites = problem.has_entries();
  args.pads = problem.grad_weight;
  args.pad_multiple = steps_.pad_multiple();
  args.inputs = problem.grad_weight ? steps_.buffers.scaled_inputs : abi::Field{};
  // By the last chunk, every token has its coefficients.
  steps_.inactive_rows_are_clear = turn.last && problem.grad_input;
  if (steps_.inactive_rows_are_clear) args.grad_hidden = steps_.grad_input;
  steps_.launch(kernels::kPackRows,
                steps_.inactive_rows_are_clear ? steps_.call.shape.tokens : active.limit, args);
}

void WgmmaProducts::begin_slabs(const abi::RowList& rows) {
  steps_.launch_threads(kernels::kDescribeRows, rows.limit, row_args(rows));
}

void WgmmaProducts::recompute_gradient(const abi::RowList& rows, Slab slab) {
  const Buffers& buffers = steps_.buffers;
  abi::ProductArgs args = product_args(
      rows, slab, matrix_of(buffers.backward_inputs, rows.limit, steps_.problem.hidden),
      weight_slab(steps_.call, slab));
  store_through_tma(matrix_of(buffers.backward_scores, rows.limit, slab.columns), args);
  launch(kernels::kSlabGradient, rows.limit, slab.columns, args);
}

void WgmmaProducts::hidden_product(const abi::RowList& rows, Slab slab, Turn turn) {
  const Buffers& buffers = steps_.buffers;
  abi::ProductArgs args =
      product_args(rows, slab, matrix_of(buffers.backward_scores, rows.limit, slab.columns),
                   weight_slab(steps_.call, slab));
  args.row_scales = buffers.selection.scales + rows.skip;
  args.split = buffers.split;
  args.destination = steps_.grad_input;
  args.add_partial = !turn.first;
  args.finish = turn.last ? abi::Finish::kAlways : abi::Finish::kNever;
  sum_into(buffers.hidden_sums, rows.limit, args);
  launch(kernels::kHiddenGradient, rows.limit, steps_.problem.hidden, args);
}

void WgmmaProducts::aim_weight_product(const WeightShare& share, abi::ProductArgs& args) {
  args.destination = share.destination;
  args.chunk = share.chunk;
  args.add_partial = share.add;
  args.first_chunk = share.turn.first;
  args.finish = share.turn.last ? abi::Finish::kAlways : abi::Finish::kOnLastChunk;
  if (share.sums.data == share.destination.data) args.finish = abi::Finish::kNever;
}

void WgmmaProducts::weight_product(const WeightShare& share) {
  const Buffers& buffers = steps_.buffers;
  const int hidden = steps_.problem.hidden;
  const int columns = share.slab.columns;
  abi::ProductArgs args = product_args(
      share.rows, share.slab, matrix_of(buffers.backward_scores, share.rows.limit, columns),
      matrix_of(buffers.scaled_inputs, share.rows.limit, hidden));
  aim_weight_product(share, args);
  sum_into(share.sums, columns, args);
  if (holds_whole_packs(share.destination, abi::Element::kBF16))
    store_through_tma(matrix_of(share.destination, columns, hidden), args);
  launch(kernels::kWeightGradient, columns, hidden, args);
}

}  // namespace grpojit::head
