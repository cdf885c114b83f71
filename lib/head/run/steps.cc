#include "lib/head/run/steps.h"

#include "lib/head/sparse/entries.h"

namespace grpojit::head {
namespace {

Tables tables_of(const op::Run& run, const Choices& choices) {
  op::Arena workspace(run.plan.values[op::kWorkspace].region, run.memory[op::kWorkspace]);
  op::Arena saved(run.plan.values[op::kSavedState].region, run.memory[op::kSavedState]);
  return take_tables(choices.problem, run.device.info().target, choices.request.shape,
                     choices.schedule, workspace, saved);
}

abi::Field grad_input_of(const Call& call, const Problem& problem, const Tables& tables) {
  if (problem.sums_grad_hidden) return by_token(call, tables.partial_grad_hidden);
  if (problem.saves_hidden_gradient && !problem.is_backward())
    return by_token(call, tables.saved_hidden_gradient);
  return call.grad_input();
}

// At most `rows` rows of a list, from its `first`.
abi::RowList part_of(abi::RowList list, int first, int rows) {
  list.skip += first;
  list.limit = std::min(rows, list.limit - first);
  return list;
}

void walk_rows(Steps& steps, const abi::RowList& part, Turn turn) {
  const std::tuple outer(steps.chunk, steps.rows, steps.turn);
  steps.chunk = steps.rows = part;
  steps.turn = turn;
  steps.walk_body();
  std::tie(steps.chunk, steps.rows, steps.turn) = outer;
}

void walk_parts(Steps& steps, const abi::RowList list) {
  int first = 0;
  do {
    const abi::RowList part = part_of(list, first, steps.step().part);
    walk_rows(steps, part, {.first = first == 0, .last = first + part.limit == list.limit});
    first += part.limit;
  } while (first < list.limit && steps.ok());
}

// The live rows, counted on the host if the GEMMs need that and some may be missing.
abi::RowList rows_to_multiply(Steps& steps) {
  const bool may_skip = steps.call[tensor::kMask].data != nullptr || steps.problem.is_backward();
  return may_skip ? steps.narrow(steps.live_rows()) : steps.live_rows();
}

}  // namespace

Steps::Steps(const op::Run& run)
    : Queue(run),
      call(static_cast<const Call&>(run.call)),
      choices(*std::any_cast<Choices>(&run.plan.choices)),
      problem(choices.problem),
      schedule(choices.schedule),
      route(dense_route(problem, device.info().target, schedule.route)),
      uses_library(head::uses_library(device.info().target, route)),
      tables(tables_of(run, choices)),
      grad_input(grad_input_of(call, problem, tables)),
      chunk(live_rows()),
      rows(chunk),
      slab{.columns = problem.vocab} {}

abi::RowList Steps::live_rows() const {
  const int* bounds = tables.batch.summary->live_bounds;
  return {.tokens = tables.batch.live,
          .bounds = bounds,
          .total = bounds + 1,
          .limit = call.shape.tokens};
}

std::vector<int> Steps::read_back(const int* numbers, int count) {
  std::vector<int> copy(count);
  if (!ok()) return copy;
  keep(device.copy(copy.data(), numbers, count * sizeof(int), stream));
  keep(device.synchronize(stream));
  return copy;
}

// A capture cannot wait for a count, so it runs every row.
abi::RowList Steps::narrow(const abi::RowList& list) {
  if (!uses_library || !ok() || device.is_capturing(stream)) return list;
  const std::vector<int> bounds = read_back(list.bounds, 2);
  abi::RowList on_host = list;
  on_host.bounds = bounds.data();
  return part_of(list, 0, on_host.count());
}

Turn Steps::next_hidden_turn() {
  const Turn next{.first = hidden_columns == 0,
                  .last = hidden_columns + slab.columns == problem.vocab};
  hidden_columns = next.last ? 0 : hidden_columns + slab.columns;
  return next;
}

abi::Field Steps::logit_gradient() const {
  abi::Field gradient = field(kScores);
  gradient.element = to_element(operand_dtype(problem, device.info().target));
  return gradient;
}

jit::Matrix Steps::weight_slab() const {
  return matrix_of(from_row(call[tensor::kWeight], slab.first), slab.columns, problem.hidden);
}

void sum_over_ranks(op::Queue& queue, const Shard& shard, void* floats, size_t count) {
  if (!queue.ok() || count == 0) return;
  const Status result = (*shard.all_reduce)(static_cast<float*>(floats), count, queue.stream);
  if (!result.ok())
    queue.keep(from_public(Status(result.code(), "all_reduce failed: " + result.message())));
}

void Steps::all_reduce(void* floats, size_t count) {
  sum_over_ranks(*this, call.shard, floats, count);
}

void Steps::merge_shards(const abi::Batch& batch, const abi::TokenOutputs& outputs,
                         bool scaled_anchors) {
  const abi::ShardArgs args{.batch = batch,
                            .shares = tables.shares,
                            .outputs = outputs,
                            .transform = call.transform,
                            .scaled_anchors = scaled_anchors,
                            .ranks = call.shape.ranks,
                            .rank = call.shard.rank,
                            .empty = call.shard.columns == 0};
  const int blocks = abi::ceil_div(call.shape.tokens, abi::kShardTokensPerBlock);
  // A saved state has every rank's shares, so a rank that computes its scores again need not ask.
  if (!problem.saved || !problem.is_backward()) {
    launch(kernels::kShareStatistics, blocks, args);
    all_reduce(tables.shares,
               sizeof(abi::ShardShare) / sizeof(float) * call.shape.ranks * call.shape.tokens);
  }
  launch(kernels::kMergeStatistics, blocks, args);
}

abi::RowArgs Steps::row_args(const abi::Field& logits, const abi::Field& gradient) const {
  return {.batch = tables.dense_batch(),
          .logits = logits,
          .gradient = gradient,
          .transform = call.transform,
          .outputs = dense_outputs(),
          .columns = problem.vocab,
          .normalised = normalises_rows(problem, device.info().target),
          .loss = call.loss};
}

void Steps::launch_rows(const op::Kernel<abi::RowArgs>& kernel, abi::RowArgs args, int count) {
  const op::Config& config = loaded(kernel.family).config;
  const int64_t row_bytes = int64_t{args.columns} * abi::element_bytes(args.logits.element);
  args.row_count = count;
  args.rows_ahead = static_cast<int>((int64_t{config.prefetch_mib} << 20) / row_bytes);
  args.segment_columns = args.columns;
  if (config.segment_kib != 0) {
    // Even segments, each of which starts on a cache line.
    const auto segments =
        static_cast<int>(abi::ceil_div(row_bytes, int64_t{config.segment_kib} << 10));
    args.segment_columns = abi::round_up(abi::ceil_div(args.columns, segments), abi::kBoxSide);
  }
  const int cluster = std::max(config.cluster, 1);
  launch(kernel, int64_t{count} * cluster * abi::ceil_div(args.columns, args.segment_columns), args,
         cluster);
}

abi::MatrixArgs Steps::matrix_args(const abi::RowList& list, const abi::Field& source,
                                   const abi::Field& destination, int columns) const {
  return {.batch = tables.batch,
          .rows = list,
          .source = source,
          .destination = destination,
          .columns = columns,
          .pad_multiple = pad_multiple()};
}

void Steps::gather(const abi::RowList& list, const abi::Field& destination, const float* scales) {
  abi::MatrixArgs args = matrix_args(list, call.input(), destination, problem.hidden);
  args.row_scales = scales;
  args.common_scale = tables.batch.summary->product_scalars;
  launch(kernels::kGatherRows, list.limit, args);
}

void Steps::convert(const abi::Field& source, const abi::Field& destination, int count, int columns,
                    bool add) {
  abi::MatrixArgs args = matrix_args({}, source, destination, columns);
  args.add = add;
  launch(kernels::kConvertRows, count, args);
}

WeightShare weight_share(const Steps& steps) {
  const abi::Field destination = from_row(steps.call[tensor::kGradWeight], steps.slab.first);
  return {.destination = destination,
          .sums = steps.problem.grad_weight_fp32 ? destination : steps.field(kWeightSums),
          .add = !steps.turn.first || steps.call.accumulate};
}

void for_each_slab(Steps& steps) {
  const Slab outer = steps.slab;
  const op::Step& loop = steps.step();
  for (int done = 0; done < loop.count && steps.ok(); done += loop.part) {
    steps.slab = {loop.first + done, std::min(loop.part, loop.count - done)};
    steps.walk_body();
  }
  steps.slab = outer;
}

void for_each_part(Steps& steps) { walk_parts(steps, steps.rows); }

void for_each_chunk(Steps& steps) { walk_parts(steps, rows_to_multiply(steps)); }

void for_each_forward_chunk(Steps& steps) {
  walk_parts(steps, dense_rows_of(steps, rows_to_multiply(steps)));
}

void for_each_chunk_of_sequences(Steps& steps) {
  const op::Step& loop = steps.step();
  int* starts = steps.array<int>(kChunkStarts);
  steps.launch(kernels::kCutChunks, 1,
               {.batch = steps.tables.batch,
                .chunk_starts = starts,
                .chunk_count = loop.count,
                .chunk_rows = loop.part});
  abi::RowList chunk = part_of(steps.live_rows(), 0, loop.part);
  for (int i = 0; i < loop.count; ++i) {
    chunk.bounds = starts + i;
    walk_rows(steps, steps.narrow(chunk), {.first = i == 0, .last = i + 1 == loop.count});
  }
}

}  // namespace grpojit::head
