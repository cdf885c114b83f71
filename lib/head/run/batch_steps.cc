#include "lib/head/run/batch_steps.h"

#include "lib/head/run/extras.h"
#include "lib/head/sparse/entries.h"

namespace grpojit::head {
namespace {

abi::SelectArgs select_args(const Steps& steps) {
  return {.batch = steps.tables.dense_batch(),
          .rows = steps.rows,
          .selection = steps.tables.selection,
          .normalised = normalises_rows(steps.problem, steps.device.info().target),
          .slope = steps.call.transform.slope};
}

void take_active_rows(Steps& steps) {
  const int* bounds = steps.tables.batch.summary->active_bounds;
  steps.rows = steps.narrow({.tokens = steps.tables.selection.tokens,
                             .bounds = bounds,
                             .total = bounds + 1,
                             .limit = steps.rows.limit});
}

// Empty under score ids, where a token with no other upstream gradient may still have one.
abi::Upstream upstream_to_skip_by(const Steps& steps) {
  return steps.problem.scored ? abi::Upstream{} : steps.call.upstream();
}

abi::Gradients gradients_of(const Call& call) {
  return {.rows = call.grad_input(),
          .weight = call[tensor::kGradWeight],
          .bias = call[tensor::kGradBias],
          .vocab = call.shard.columns};
}

}  // namespace

void launch_prepare_batch(op::Queue& queue, const Call& call, const abi::Batch& batch,
                          const abi::Upstream& skip_by) {
  // Each block reads the tokens before its own, so their number is kept small.
  constexpr int kMostBlocks = 32;
  const int tokens = std::max(call.shape.tokens, 1);
  const int threads = queue.loaded(family::kBatch).threads;
  const int per_block =
      threads == 0 ? tokens : abi::round_up(abi::ceil_div(tokens, kMostBlocks), threads);
  queue.launch(kernels::kPrepareBatch, abi::ceil_div(tokens, per_block),
               {.batch = batch,
                .token_ids = call[tensor::kTokenIds],
                .mask = call[tensor::kMask],
                .offsets = call[tensor::kCuSeqlens],
                .temperature = call[tensor::kTemperature],
                .upstream = skip_by,
                .outputs = call.outputs(),
                .status = call.status(),
                .positions = call.shape.longest,
                .vocab = call.shard.whole_vocab,
                .tokens_per_block = per_block,
                .first_id = call.shard.first_id,
                .columns = call.shard.columns});
  if (call.loss.normalisers.skips_empty_sequences)
    queue.launch(kernels::kCountLiveSequences, 1, batch);
}

void prepare_batch(Steps& steps) {
  launch_prepare_batch(steps, steps.call, steps.tables.batch, upstream_to_skip_by(steps));
}

void load_upstream(Steps& steps) {
  const Call& call = steps.call;
  steps.launch(kernels::kLoadUpstream,
               std::max(abi::ceil_div(call.shape.tokens, abi::kUpstreamTokensPerBlock), 1),
               {.batch = steps.tables.batch,
                .upstream = call.upstream(),
                .status = call.status(),
                .otherwise = steps.problem.is_backward() ? 0.0F : 1.0F});
}

void apply_objective(Steps& steps) {
  const Call& call = steps.call;
  const Problem& problem = steps.problem;
  const abi::Batch& batch = steps.tables.batch;
  if (problem.sharded)
    steps.merge_shards(steps.tables.dense_batch(), steps.dense_outputs(), uses_wgmma(steps.route));
  if (problem.support) normalise_over_supports(steps);
  if (!problem.is_loss()) return;
  if (problem.objective.entropy_quantile)
    steps.launch(kernels::kFindEntropyThreshold, 1,
                 {.batch = batch, .quantile = call.entropy_quantile});
  steps.launch(kernels::kApplyObjective, call.shape.sequences,
               {.batch = batch, .rows = steps.chunk, .loss = call.loss});
}

void select_rows(Steps& steps) {
  steps.launch(kernels::kSelectRows, 1, select_args(steps));
  take_active_rows(steps);
}

void apply_objective_and_select(Steps& steps) {
  steps.launch(
      kernels::kChunkObjective, steps.call.shape.sequences,
      {.objective = {.batch = steps.tables.batch, .rows = steps.chunk, .loss = steps.call.loss},
       .select = select_args(steps)});
  take_active_rows(steps);
}

void sum_logits(Steps& steps) {
  abi::RowArgs args = steps.row_args(steps.call.input(), steps.grad_input);
  if (!steps.problem.needs_dense_statistics()) args.wanted = steps.tables.entries.is_whole;
  steps.launch_rows(kernels::kRowStatistics, args, steps.call.shape.tokens);
  sum_extras(steps, {}, args.logits);
}

void differentiate_logits(Steps& steps) {
  steps.launch_rows(kernels::kRowBackward, steps.row_args(steps.call.input(), steps.grad_input),
                    steps.call.shape.tokens);
  if (steps.problem.has_entries()) patch_callers_gradient(steps);
}

void logits_to_gradient(Steps& steps) {
  steps.launch_rows(kernels::kRowOnePass, steps.row_args(steps.call.input(), steps.grad_input),
                    steps.call.shape.tokens);
}

void widen_bias(Steps& steps) {
  steps.convert(steps.call[tensor::kBias], floats_at(steps.tables.bias), 1, steps.problem.vocab);
}

void gather_hidden_states(Steps& steps) {
  steps.gather(steps.rows, steps.field(kInputs));
  if (const abi::Field scaled = steps.field(kScaledInputs); scaled.data != nullptr)
    steps.gather(steps.rows, scaled, steps.row_scales());
}

void sum_bias_gradient(Steps& steps) {
  const Slab slab = steps.slab;
  abi::MatrixArgs args =
      steps.matrix_args(steps.rows, steps.logit_gradient(),
                        floats_at(steps.tables.bias_sums + slab.first), slab.columns);
  args.row_scales = steps.row_scales();
  args.add = !steps.turn.first;
  steps.launch(kernels::kSumColumns, abi::ceil_div(slab.columns, abi::kColumnSumWidth), args);
}

void write_bias_gradient(Steps& steps) {
  steps.convert(floats_at(steps.tables.bias_sums), steps.call[tensor::kGradBias], 1,
                steps.problem.vocab, steps.call.accumulate);
}

void clear_inactive_rows(Steps& steps) {
  steps.launch(kernels::kClearInactiveRows, steps.call.shape.tokens,
               steps.matrix_args({}, {}, steps.grad_input, steps.problem.hidden));
}

void scale_saved_gradient(Steps& steps) {
  steps.launch(kernels::kScaleByUpstream, steps.call.shape.tokens,
               steps.matrix_args({}, steps.tables.saved_hidden_gradient, steps.grad_input,
                                 steps.problem.hidden));
  steps.has_work_tally = true;  // The forward's.
}

void publish_loss(Steps& steps) {
  const Call& call = steps.call;
  const auto number = [&](tensor::Id id) { return reinterpret_cast<float*>(call[id].data); };
  abi::PublishArgs args{.batch = steps.tables.batch,
                        .loss_scale = call.loss.operands[abi::Loss::kLossScale],
                        .num_items = call.loss.operands[abi::Loss::kNumItems],
                        .num_sequences = call.loss.operands[abi::Loss::kNumSequences],
                        .loss = number(tensor::kLoss),
                        .status = call.status(),
                        .has_sampler_terms = call.loss.has(abi::Loss::kSamplingLogprob),
                        .gradients = gradients_of(call)};
  for (int metric = 0; metric < abi::metric::kCount; ++metric)
    args.metrics[metric] = number(tensor::of_metric(metric));
  steps.launch(kernels::kPublishLoss, 1, args);
}

void spoil_gradients(Steps& steps) {
  steps.launch(kernels::kSpoilGradients, 1,
               {.batch = steps.tables.batch,
                .upstream = upstream_to_skip_by(steps),
                .gradients = gradients_of(steps.call)});
}

void publish_work(Steps& steps) {
  const abi::Field& shares = steps.call[tensor::kGradientWork];
  if (shares.data == nullptr) return;
  steps.launch(kernels::kPublishWork, 1,
               {.summary = steps.has_work_tally ? steps.tables.batch.summary : nullptr,
                .shares = shares,
                .wanted = {steps.problem.grad_input, steps.problem.grad_weight}});
}

}  // namespace grpojit::head
