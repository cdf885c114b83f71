#include "lib/head/run/wgmma_products.h"

namespace grpojit::head::wgmma {
namespace {

constexpr int kMostUnpacedRows = 2048;

void store_through_tma(Steps& steps, const jit::Matrix& out, abi::ProductArgs& args) {
  args.store = true;
  if (out.rows > 0) steps.keep(steps.device.encode_tensor_map(out, abi::kStoreBoxRows, args.out));
}

// Gives a gradient product its fp32 partial sums, once `args.finish` is set.
void sum_into(Steps& steps, const abi::Field& sums, int rows, abi::ProductArgs& args) {
  args.partial = sums;
  args.has_partial_out = args.finish != abi::Finish::kAlways && rows > 0 &&
                         holds_whole_packs(sums, abi::Element::kF32);
  if (!args.has_partial_out) return;
  steps.keep(steps.device.encode_tensor_map(matrix_of(sums, rows, steps.problem.hidden),
                                            abi::kStoreBoxRows, args.partial_out));
}

void forward_into(Steps& steps, const abi::Field& scores) {
  const abi::RowList& rows = steps.rows;
  abi::ScoreRowArgs by_row = row_args(steps);
  by_row.scores = scores;
  const int row_blocks = abi::ceil_div(rows.limit, abi::kScoreRowsPerBlock);
  steps.launch(kernels::kAnchorRows, row_blocks, by_row);
  abi::ProductArgs args = product_args(
      steps, rows,
      matrix_of(by_row.inputs, abi::round_up(rows.limit, abi::kBoxSide), steps.problem.hidden),
      steps.weight_slab());
  args.stored_columns = by_row.stored_columns;
  if (by_row.scores.data != nullptr)
    store_through_tma(steps, matrix_of(by_row.scores, rows.limit, args.stored_columns), args);
  launch(steps, kernels::kScores, rows.limit, steps.slab.columns, args);
  steps.launch(kernels::kFinishRows, row_blocks, by_row);
  if (steps.problem.extras.any())
    steps.launch_threads(kernels::kSumBlockExtras, rows.limit, by_row);
}

}  // namespace

abi::SplitRoom split_room(const Steps& steps) {
  return {.sums = steps.array<float>(kSplitSums),
          .arrivals = steps.array<int>(kSplitArrivals),
          .tiles = static_cast<int>(steps.region(kSplitArrivals).rows)};
}

abi::ScoreRowArgs row_args(const Steps& steps) {
  const Tables& tables = steps.tables;
  return {.batch = tables.dense_batch(),
          .rows = steps.rows,
          .hidden_states = steps.call.input(),
          .inputs = steps.field(kInputs),
          .weight = steps.call[tensor::kWeight],
          .scores = steps.field(kScores),
          .bias = tables.bias,
          .anchors = steps.array<abi::RowAnchor>(kAnchors),
          .sums = steps.array<abi::BlockSums>(kBlockSums),
          .block_extras = steps.array<abi::BlockExtras>(kBlockExtras),
          .extras = tables.extras,
          .gradients = steps.array<abi::RowGradient>(kRowGradients),
          .row_scales = tables.selection.scales,
          .best_others = steps.array<float>(kBestOthers),
          .split = split_room(steps),
          .transform = steps.call.transform,
          .outputs = steps.dense_outputs(),
          .vocab = steps.problem.vocab,
          .whole_vocab = steps.call.shard.whole_vocab,
          .stored_columns = static_cast<int>(steps.region(kScores).columns),
          .hidden = steps.problem.hidden,
          .sharded = steps.problem.sharded};
}

abi::ProductArgs product_args(Steps& steps, const abi::RowList& rows, const jit::Matrix& a,
                              const jit::Matrix& b) {
  abi::ProductArgs args{};
  args.rows = rows;
  args.columns = steps.slab.columns;
  args.first_column = steps.slab.first;
  args.hidden = steps.problem.hidden;
  args.transform = steps.call.transform;
  args.bias = steps.tables.bias;
  args.anchors = steps.array<abi::RowAnchor>(kAnchors);
  args.sums = steps.array<abi::BlockSums>(kBlockSums);
  args.block_extras = steps.array<abi::BlockExtras>(kBlockExtras);
  args.extras = steps.tables.extras;
  args.gradients = steps.array<abi::RowGradient>(kRowGradients);
  args.tokens = steps.tables.batch.tokens;
  args.enabled = steps.exact_enabled;
  if (rows.limit == 0) return args;
  steps.keep(steps.device.encode_tensor_map(a, abi::kBoxSide, args.a));
  steps.keep(steps.device.encode_tensor_map(b, abi::kBoxSide, args.b));
  return args;
}

void launch(Steps& steps, const op::Kernel<abi::ProductArgs>& kernel, int m, int n,
            abi::ProductArgs& args) {
  const jit::LaunchShape grid =
      gemm::grid_of(steps.loaded(kernel.family).config, steps.device.info(), m, n, args);
  // Clusters in step would all add their short tiles to the sums at once, and wait for memory.
  if (kernel.family == family::kWeightGradient && args.has_partial_out &&
      args.rows.limit <= kMostUnpacedRows)
    args.pace = 0;
  args.scheduler = &steps.tables.batch.summary->scheduler;
  steps.launch(kernel, grid.blocks, args, grid.cluster);
}

void forward(Steps& steps) { forward_into(steps, steps.field(kScores)); }

void forward_keeping(Steps& steps) {
  forward_into(steps, from_row(steps.field(kScores), steps.rows.skip));
}

void pack_gradient(Steps& steps) {
  abi::ScoreRowArgs args = row_args(steps);
  args.chunk = steps.chunk;
  args.source_rows = steps.tables.selection.source_rows;
  args.always_rewrites = steps.problem.has_entries();
  args.inputs = steps.field(kScaledInputs);
  args.pads = args.inputs.data != nullptr;
  args.pad_multiple = steps.pad_multiple();
  // By the last chunk, every token has its coefficients, so the inactive rows are known.
  const bool clears = steps.turn.last && steps.problem.grad_input;
  if (clears) args.grad_hidden = steps.grad_input;
  steps.launch(kernels::kPackRows, clears ? steps.call.shape.tokens : steps.rows.limit, args);
}

void describe_rows(Steps& steps) {
  steps.launch_threads(kernels::kDescribeRows, steps.rows.limit, row_args(steps));
}

void recompute_gradient(Steps& steps) {
  const int rows = steps.rows.limit;
  abi::ProductArgs args =
      product_args(steps, steps.rows, matrix_of(steps.field(kInputs), rows, steps.problem.hidden),
                   steps.weight_slab());
  store_through_tma(steps, matrix_of(steps.field(kScores), rows, steps.slab.columns), args);
  launch(steps, kernels::kSlabGradient, rows, steps.slab.columns, args);
}

void hidden_product(Steps& steps) {
  const int rows = steps.rows.limit;
  const Turn turn = steps.next_hidden_turn();
  abi::ProductArgs args =
      product_args(steps, steps.rows, matrix_of(steps.field(kScores), rows, steps.slab.columns),
                   steps.weight_slab());
  args.row_scales = steps.row_scales();
  args.split = split_room(steps);
  args.destination = steps.grad_input;
  args.add_partial = !turn.first;
  args.finish = turn.last ? abi::Finish::kAlways : abi::Finish::kNever;
  sum_into(steps, steps.field(kHiddenSums), rows, args);
  launch(steps, kernels::kHiddenGradient, rows, steps.problem.hidden, args);
}

void aim_weight_product(const Steps& steps, abi::ProductArgs& args) {
  const WeightShare share = weight_share(steps);
  args.destination = share.destination;
  args.partial = share.sums;
  args.chunk = steps.chunk;
  args.add_partial = share.add;
  args.first_chunk = steps.turn.first;
  args.finish = steps.turn.last ? abi::Finish::kAlways : abi::Finish::kOnLastChunk;
  if (share.sums.data == share.destination.data) args.finish = abi::Finish::kNever;
}

void weight_product(Steps& steps) {
  const int rows = steps.rows.limit;
  const int columns = steps.slab.columns;
  const int hidden = steps.problem.hidden;
  abi::ProductArgs args =
      product_args(steps, steps.rows, matrix_of(steps.field(kScores), rows, columns),
                   matrix_of(steps.field(kScaledInputs), rows, hidden));
  aim_weight_product(steps, args);
  sum_into(steps, args.partial, columns, args);
  if (holds_whole_packs(args.destination, abi::Element::kBF16))
    store_through_tma(steps, matrix_of(args.destination, columns, hidden), args);
  launch(steps, kernels::kWeightGradient, columns, hidden, args);
}

}  // namespace grpojit::head::wgmma
