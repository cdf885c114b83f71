#include "lib/head/steps.h"

#include <algorithm>

#include "lib/head/entries.h"

namespace grpojit::head {

abi::RowList part_of(abi::RowList list, int first, int rows) {
  list.skip += first;
  list.limit = std::min(rows, list.limit - first);
  return list;
}

abi::RowList Steps::live_rows() const {
  const int* bounds = buffers.batch.summary->live_bounds;
  return {.tokens = buffers.batch.live,
          .bounds = bounds,
          .total = bounds + 1,
          .limit = call.shape.tokens};
}

void Steps::prepare_batch() {
  // Each block reads the tokens before its own, so their number is kept small.
  constexpr int kMostBlocks = 32;
  const int tokens = std::max(call.shape.tokens, 1);
  const int threads = kernels[kernels::Family::kBatch].threads;
  const int per_block =
      threads == 0 ? tokens : abi::round_up(abi::ceil_div(tokens, kMostBlocks), threads);
  launch(kernels::kPrepareBatch, abi::ceil_div(tokens, per_block),
         {.batch = buffers.batch,
          .token_ids = call[tensor::kTokenIds],
          .mask = call[tensor::kMask],
          .offsets = call[tensor::kCuSeqlens],
          .temperature = call[tensor::kTemperature],
          // A token with no other upstream gradient may still have one at its score ids.
          .upstream = problem.scored ? abi::Upstream{} : call.upstream(),
          .outputs = call.outputs(),
          .status = call.status(),
          .positions = call.shape.longest,
          .vocab = call.shard.whole_vocab,
          .tokens_per_block = per_block,
          .first_id = call.shard.first_id,
          .columns = call.shard.columns});
  if (call.loss.normalisers.skips_empty_sequences)
    launch(kernels::kCountLiveSequences, 1, buffers.batch);
  cut_chunks(schedule);
}

void Steps::cut_chunks(const Schedule& chunks) {
  if (buffers.chunk_starts == nullptr) return;
  launch(kernels::kCutChunks, 1,
         {.batch = buffers.batch,
          .chunk_starts = buffers.chunk_starts,
          .chunk_count = chunk_count(problem, call.shape, chunks),
          .chunk_rows = chunks.chunk_rows});
}

void Steps::load_upstream(float otherwise) {
  launch(kernels::kLoadUpstream,
         std::max(abi::ceil_div(call.shape.tokens, abi::kUpstreamTokensPerBlock), 1),
         {.batch = buffers.batch,
          .upstream = call.upstream(),
          .status = call.status(),
          .otherwise = otherwise});
}

void Steps::all_reduce(void* floats, size_t count) {
  if (!ok() || count == 0) return;
  const Status result = (*call.shard.all_reduce)(static_cast<float*>(floats), count, stream);
  if (!result.ok())
    keep(from_public(Status(result.code(), "all_reduce failed: " + result.message())));
}

void Steps::merge_shards(const abi::Batch& batch, const abi::TokenOutputs& outputs,
                         bool scaled_anchors) {
  const abi::ShardArgs args{.batch = batch,
                            .shares = buffers.shares,
                            .outputs = outputs,
                            .transform = call.transform,
                            .scaled_anchors = scaled_anchors,
                            .ranks = call.shape.ranks,
                            .rank = call.shard.rank,
                            .empty = call.shard.columns == 0};
  const int blocks = abi::ceil_div(call.shape.tokens, abi::kShardTokensPerBlock);
  if (!has_shares) {
    launch(kernels::kShareStatistics, blocks, args);
    all_reduce(buffers.shares,
               sizeof(abi::ShardShare) / sizeof(float) * call.shape.ranks * call.shape.tokens);
  }
  launch(kernels::kMergeStatistics, blocks, args);
}

void Steps::apply_objective(const abi::RowList& rows) {
  if (problem.sharded)
    merge_shards(buffers.dense_batch(), dense_outputs(), kernels::uses_wgmma(dense_route));
  normalise_over_supports(*this, rows);
  if (!problem.is_loss()) return;
  if (problem.objective.entropy_quantile) {
    launch(kernels::kFindEntropyThreshold, 1,
           {.batch = buffers.batch, .quantile = call.entropy_quantile});
  }
  launch(kernels::kApplyObjective, call.shape.sequences,
         {.batch = buffers.batch, .rows = rows, .loss = call.loss});
}

abi::SelectArgs Steps::select_args(const abi::RowList& rows) const {
  return {.batch = buffers.dense_batch(),
          .rows = rows,
          .selection = buffers.selection,
          .normalised = normalises_rows(problem, device.info().target),
          .slope = call.transform.slope};
}

abi::RowList Steps::active_rows(const abi::RowList& rows) const {
  const int* bounds = buffers.batch.summary->active_bounds;
  return {.tokens = buffers.selection.tokens,
          .bounds = bounds,
          .total = bounds + 1,
          .limit = rows.limit};
}

abi::RowList Steps::select_active(const abi::RowList& rows) {
  launch(kernels::kSelectRows, 1, select_args(rows));
  return active_rows(rows);
}

void Steps::publish_loss() {
  const abi::Gradients gradients{.rows = call.grad_input(),
                                 .weight = call[tensor::kGradWeight],
                                 .bias = call[tensor::kGradBias],
                                 .vocab = call.shard.columns};
  if (problem.is_backward()) {
    launch(kernels::kSpoilGradients, 1,
           {.batch = buffers.batch,
            .upstream = problem.scored ? abi::Upstream{} : call.upstream(),
            .gradients = gradients});
  }
  if (!problem.is_loss()) return;
  const auto number = [&](tensor::Id id) { return reinterpret_cast<float*>(call[id].data); };
  abi::PublishArgs args{.batch = buffers.batch,
                        .loss_scale = call.loss.operands[abi::Loss::kLossScale],
                        .num_items = call.loss.operands[abi::Loss::kNumItems],
                        .num_sequences = call.loss.operands[abi::Loss::kNumSequences],
                        .loss = number(tensor::kLoss),
                        .status = call.status(),
                        .has_sampler_terms = call.loss.has(abi::Loss::kSamplingLogprob),
                        .gradients = gradients};
  for (int metric = 0; metric < abi::metric::kCount; ++metric)
    args.metrics[metric] = number(tensor::of_metric(metric));
  launch(kernels::kPublishLoss, 1, args);
}

void Steps::publish_work() {
  if (call[tensor::kGradientWork].data == nullptr) return;
  launch(kernels::kPublishWork, 1,
         {.summary = has_work_tally ? buffers.batch.summary : nullptr,
          .shares = call[tensor::kGradientWork],
          .wanted = {problem.grad_input, problem.grad_weight}});
}

abi::RowList Steps::apply_objective_and_select(const abi::RowList& rows) {
  launch(kernels::kChunkObjective, call.shape.sequences,
         {.objective = {.batch = buffers.batch, .rows = rows, .loss = call.loss},
          .select = select_args(rows)});
  return active_rows(rows);
}

bool merges_chunk_objective(const Problem& problem, Route route) {
  return route == Route::kFused && problem.is_loss() && problem.has_gradient() &&
         !problem.sharded && !problem.has_entries() && !problem.objective.entropy_quantile;
}

abi::RowArgs Steps::row_args(const abi::Field& logits, const abi::Field& gradient) const {
  return {.batch = buffers.dense_batch(),
          .logits = logits,
          .gradient = gradient,
          .transform = call.transform,
          .outputs = dense_outputs(),
          .columns = problem.vocab,
          .normalised = normalises_rows(problem, device.info().target),
          .loss = call.loss};
}

void Steps::launch_rows(const kernels::Kernel<abi::RowArgs>& kernel, abi::RowArgs args, int rows) {
  const kernels::Config& config = kernels[kernel.family].config;
  const int64_t row_bytes = int64_t{args.columns} * abi::element_bytes(args.logits.element);
  args.row_count = rows;
  args.rows_ahead = static_cast<int>((int64_t{config.prefetch_mib} << 20) / row_bytes);
  args.segment_columns = args.columns;
  if (config.segment_kib != 0) {
    // Even segments, each of which starts on a cache line.
    const auto segments =
        static_cast<int>(abi::ceil_div(row_bytes, int64_t{config.segment_kib} << 10));
    args.segment_columns = abi::round_up(abi::ceil_div(args.columns, segments), abi::kBoxSide);
  }
  const int cluster = std::max(config.cluster, 1);
  launch(kernel, int64_t{rows} * cluster * abi::ceil_div(args.columns, args.segment_columns), args,
         cluster);
}

abi::MatrixArgs Steps::matrix_args(const abi::RowList& rows, const abi::Field& source,
                                   const abi::Field& destination, int columns) const {
  return {.batch = buffers.batch,
          .rows = rows,
          .source = source,
          .destination = destination,
          .columns = columns,
          .pad_multiple = pad_multiple()};
}

int Steps::pad_multiple() const {
  // A wgmma product stops at the end of the last box; the matrix library reads every row.
  return kernels::uses_library(device.info().target, dense_route) ? 0 : abi::kBoxSide;
}

void Steps::gather(const abi::RowList& rows, const abi::Field& destination, bool scaled) {
  gather_scaled(rows, destination, scaled ? buffers.selection.scales + rows.skip : nullptr);
}

void Steps::gather_scaled(const abi::RowList& rows, const abi::Field& destination,
                          const float* scales) {
  abi::MatrixArgs args = matrix_args(rows, call.input(), destination, problem.hidden);
  args.row_scales = scales;
  args.common_scale = buffers.batch.summary->product_scalars;
  launch(kernels::kGatherRows, rows.limit, args);
}

void Steps::convert(const abi::Field& source, const abi::Field& destination, int rows, int columns,
                    bool add) {
  abi::MatrixArgs args = matrix_args({}, source, destination, columns);
  args.add = add;
  launch(kernels::kConvertRows, rows, args);
}

}  // namespace grpojit::head
