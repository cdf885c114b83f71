#include "lib/sampler/steps.h"

#include "lib/head/plan/step_list.h"
#include "lib/head/run/library_products.h"
#include "lib/head/run/wgmma_products.h"
#include "lib/sampler/kernels.h"

namespace grpojit::sampler {
namespace {

using head::Problem;
using head::Steps;
using head::uses_wgmma;

abi::SampleRoom take_room(op::Arena& arena, const Problem& problem, const head::Shape& shape,
                          const head::Schedule& schedule) {
  const int64_t rows = schedule.chunk_rows;
  const int64_t blocks = abi::ceil_div(problem.vocab, abi::kScoreBlockColumns);
  const int64_t row_bytes =
      int64_t{problem.vocab} * (problem.is_linear() ? 4 : size_of(problem.dtype));
  const int64_t swept = abi::is_worth_sweeping(problem.vocab) ? rows : 0;
  return {.logits = uses_wgmma(schedule.route)
                        ? arena.take_matrix(rows, blocks * abi::kScoreBlockColumns, DType::kFloat32)
                        : abi::Field{},
          .masses = arena.take<abi::BlockMass>(rows * blocks),
          .spans = arena.take<char>(rows * abi::span_count(row_bytes) * abi::kSpanSumsBytes),
          .swept = arena.take<abi::SweptRow>(swept),
          .swept_lists = arena.take<abi::SweptLists>(swept),
          .swept_sums = arena.take<abi::SweptSums>(swept * abi::slice_count(problem.vocab) *
                                                   abi::kSamplerWarps),
          .draws = arena.take<abi::DrawnRow>(rows),
          .ranks = arena.take<abi::Rank>(rows * shape.listed_ids),
          .dots = arena.take<float>(problem.is_linear() ? rows * shape.listed_ids : 0)};
}

// Whether a number filters every row, so that none has a log-prob over the whole vocabulary.
bool filters_every_row(const abi::Filters& filters) {
  return filters.temperature.otherwise == 0 || filters.every_top_k > 0 ||
         filters.top_p.otherwise < 1 || filters.min_p.otherwise > 0;
}

// Whether the sweeps may have work: they serve no row under top-k, and none that is drawn whole.
bool may_sweep(const Call& call) {
  const abi::Filters& filters = call.filters;
  if (!abi::is_worth_sweeping(call.problem.vocab) || filters.temperature.otherwise == 0 ||
      filters.every_top_k > 0)
    return false;
  return call.shape.listed_ids > 0 || filters_every_row(filters) ||
         std::ranges::any_of(std::array{filters.top_p.field.data, filters.min_p.field.data,
                                        filters.allowed.data, call.samples.support_sizes.data},
                             [](const char* data) { return data != nullptr; });
}

// Most supports are short, so most of these teams have nothing to do, and a large batch takes
// fewer.
int teams_per_support(int rows) { return std::clamp(2048 / rows, 8, 32); }

abi::DrawArgs draw_args(const Steps& steps) {
  const auto& call = static_cast<const Call&>(steps.call);
  const abi::RowList& rows = steps.rows;
  const head::Tables& tables = steps.tables;
  const bool fused = uses_wgmma(steps.schedule.route);
  op::Arena arena({.rows = room_bytes(steps.problem, call.shape, steps.schedule), .pitch = 1},
                  tables.own);
  const abi::SampleRoom room = take_room(arena, steps.problem, call.shape, steps.schedule);
  const abi::Field own_logits = fused ? room.logits : steps.field(head::kScores);
  return {.batch = tables.batch,
          .first_row = rows.skip,
          .rows = rows.limit,
          .sequence_length = call.shape.longest,
          .logits = steps.problem.is_linear() ? own_logits : call[tensor::kLogits],
          .fused = fused,
          .swept = may_sweep(call),
          .softcap = steps.problem.softcap,
          .transform = call.transform,
          .seeds = call[tensor::kSeeds],
          .positions = call[tensor::kPositions],
          .filters = call.filters,
          .room = room,
          .listed_ids = call.shape.listed_ids,
          .samples = call.samples,
          .outputs = call.outputs(),
          .status = call.status(),
          .hidden = call[tensor::kHidden],
          .weight = call[tensor::kWeight],
          .bias = call[tensor::kBias],
          .hidden_size = steps.problem.hidden,
          .staged_hidden = steps.field(head::kInputs),
          .staged_bias = tables.bias,
          .staged_rows = fused ? abi::round_up(rows.limit, abi::kBoxSide) : rows.limit,
          .teams_per_support = teams_per_support(rows.limit)};
}

int column_blocks(const Problem& problem) {
  return abi::ceil_div(problem.vocab, abi::kScoreBlockColumns);
}

void weigh_and_draw(Steps& steps, const abi::DrawArgs& args) {
  const int64_t slices = int64_t{args.rows} * abi::slice_count(steps.problem.vocab);
  // The fused GEMM has weighed the blocks, but without the mask.
  if (!args.fused || args.filters.allowed.data != nullptr)
    steps.launch(kernels::kWeighBlocks, slices, args);
  if (args.swept) {
    steps.launch(kernels::kPlanSweeps, args.rows, args);
    steps.launch(kernels::kSweepHistogram, slices, args);
    steps.launch(kernels::kSweepSums, slices, args);
  }
  steps.launch(kernels::kDrawTokens, args.rows, args);
}

void draw_on_fused_route(Steps& steps, const abi::DrawArgs& args) {
  const Problem& problem = steps.problem;
  abi::ProductArgs product = head::wgmma::product_args(
      steps, steps.rows, gemm::matrix_of(args.staged_hidden, args.staged_rows, problem.hidden),
      steps.weight_slab());
  product.destination = args.logits;
  product.partial = {.data = reinterpret_cast<char*>(args.room.masses),
                     .position_stride = column_blocks(problem) * int64_t{sizeof(abi::BlockMass)}};
  head::wgmma::launch(steps, kernels::kSamplerLogits, args.rows, problem.vocab, product);
  weigh_and_draw(steps, args);
  if (!filters_every_row(args.filters))
    steps.launch(kernels::kScoreBySums, args.rows,
                 {.draw = args, .rows = head::wgmma::row_args(steps)});
}

void draw_from_logits(Steps& steps) { weigh_and_draw(steps, draw_args(steps)); }

void draw_from_head(Steps& steps) {
  const abi::DrawArgs args = draw_args(steps);
  steps.launch(kernels::kStageHead, args.staged_rows, args);
  if (args.fused) {
    draw_on_fused_route(steps, args);
  } else {
    head::library::logits_product(steps);
    weigh_and_draw(steps, args);
  }
  if (args.samples.support_ids.width == 0) return;
  steps.launch(kernels::kDotSupports, int64_t{args.rows} * args.teams_per_support, args);
  steps.launch(kernels::kScoreByDots, args.rows, args);
}

// With rows, their first kernel does this.
void clear_status(Steps& steps) {
  if (abi::i64* status = steps.call.status())
    steps.keep(steps.device.fill(status, 0, sizeof(*status), steps.stream));
}

}  // namespace

int64_t room_bytes(const Problem& problem, const head::Shape& shape,
                   const head::Schedule& schedule) {
  op::Arena arena(op::kWorkspace);
  take_room(arena, problem, shape, schedule);
  return arena.peak();
}

void list_steps(head::StepList& list) {
  if (list.shape.tokens == 0) return list.add(GRPOJIT_ACTION(clear_status));
  list.repeat_over_rows(GRPOJIT_ACTION(head::for_each_part), list.schedule.chunk_rows, [&] {
    if (!list.problem.is_linear()) return list.add(GRPOJIT_ACTION(draw_from_logits));
    const head::ChunkLayout& layout = list.layout.chunk;
    constexpr op::Access kWrite = op::Access::kWrite;
    list.add(GRPOJIT_ACTION(draw_from_head),
             {{head::kInputs, kWrite, list.define("a chunk's hidden states", layout.inputs)},
              {head::kScores, kWrite, list.define(head::kChunkValue, layout.scores)},
              {head::kBlockSums, kWrite, list.define("the blocks' sums", layout.block_sums)}});
  });
}

}  // namespace grpojit::sampler
