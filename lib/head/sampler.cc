#include "lib/head/sampler.h"

#include "lib/head/library_products.h"
#include "lib/head/wgmma_products.h"

namespace grpojit::head {
namespace {

// Whether a number filters every row, so that none has a log-prob over the whole vocabulary.
bool filters_every_row(const abi::Filters& filters) {
  return filters.temperature.otherwise == 0 || filters.every_top_k > 0 ||
         filters.top_p.otherwise < 1 || filters.min_p.otherwise > 0;
}

// Whether every row's log-prob is over the whole vocabulary, and goes into no list.
bool is_plain_draw(const abi::DrawArgs& args) {
  const abi::Filters& filters = args.filters;
  return args.listed_ids == 0 && !filters_every_row(filters) &&
         std::ranges::all_of(
             std::array{filters.temperature.field.data, filters.top_k.data,
                        filters.top_p.field.data, filters.min_p.field.data, filters.allowed.data},
             [](const char* data) { return data == nullptr; });
}

abi::DrawArgs draw_args(const Steps& steps, const abi::RowList& rows) {
  const Call& call = steps.call;
  const Buffers& buffers = steps.buffers;
  const bool fused = kernels::uses_wgmma(steps.schedule.route);
  const abi::Field& own_logits = fused ? buffers.sampler.logits : buffers.scores;
  return {.batch = buffers.batch,
          .first_row = rows.skip,
          .rows = rows.limit,
          .sequence_length = call.shape.longest,
          .logits = steps.problem.is_linear() ? own_logits : call[tensor::kLogits],
          .fused = fused,
          .softcap = steps.problem.softcap,
          .transform = call.transform,
          .seeds = call[tensor::kSeeds],
          .positions = call[tensor::kPositions],
          .filters = call.filters,
          .room = buffers.sampler,
          .listed_ids = call.shape.listed_ids,
          .samples = call.samples,
          .outputs = call.outputs(),
          .status = call.status(),
          .hidden = call[tensor::kHidden],
          .weight = call[tensor::kWeight],
          .bias = call[tensor::kBias],
          .hidden_size = steps.problem.hidden,
          .staged_hidden = buffers.inputs,
          .staged_bias = buffers.bias,
          .staged_rows = fused ? abi::round_up(rows.limit, abi::kBoxSide) : rows.limit};
}

int column_blocks(const Problem& problem) {
  return abi::ceil_div(problem.vocab, abi::kScoreBlockColumns);
}

void weigh_and_draw(Steps& steps, const abi::DrawArgs& args) {
  // The fused GEMM has weighed the blocks, but without the mask.
  if (!args.fused || args.filters.allowed.data != nullptr) {
    const int teams = abi::ceil_div(column_blocks(steps.problem), abi::kBlocksPerWeighing);
    steps.launch(kernels::kWeighBlocks, int64_t{args.rows} * teams, args);
  }
  steps.launch(kernels::kDrawTokens, args.rows, args);
}

void draw_on_fused_route(Steps& steps, const abi::RowList& rows, const abi::DrawArgs& args) {
  const Problem& problem = steps.problem;
  const Slab all{.columns = problem.vocab};
  WgmmaProducts products(steps);
  abi::ProductArgs product = products.product_args(
      rows, all, matrix_of(args.staged_hidden, args.staged_rows, problem.hidden),
      weight_slab(steps.call, all));
  product.destination = args.logits;
  product.partial = {.data = reinterpret_cast<char*>(args.room.masses),
                     .position_stride = column_blocks(problem) * int64_t{sizeof(abi::BlockMass)}};
  products.launch(kernels::kSamplerLogits, rows.limit, all.columns, product);
  weigh_and_draw(steps, args);
  if (filters_every_row(args.filters)) return;

  // The forward of `linear_logprobs`, with the stored logits in place of its GEMM.
  const abi::ScoreRowArgs by_row = products.row_args(rows);
  const int row_blocks = abi::ceil_div(rows.limit, abi::kScoreRowsPerBlock);
  const int64_t warps =
      int64_t{abi::ceil_div(rows.limit, abi::kStoreBoxRows)} * column_blocks(problem);
  steps.launch(kernels::kAnchorRows, row_blocks, by_row);
  steps.launch(kernels::kRescoreBlocks, abi::ceil_div<int64_t>(warps, abi::kRescoreThreads / 32),
               {.product = product, .room = args.room});
  steps.launch(kernels::kFinishRows, row_blocks, by_row);
}

void draw_from_head(Steps& steps, const abi::RowList& rows, const abi::DrawArgs& args) {
  steps.launch(kernels::kStageHead, args.staged_rows, args);
  if (args.fused) {
    draw_on_fused_route(steps, rows, args);
    if (is_plain_draw(args)) return;
  } else {
    LibraryProducts(steps).logits_product(args.staged_hidden, args.logits, args.rows,
                                          {.columns = steps.problem.vocab});
    weigh_and_draw(steps, args);
  }
  if (args.samples.support_ids.width > 0)
    steps.launch(kernels::kDotSupports, int64_t{args.rows} * abi::kTeamsPerSampledSupport, args);
  steps.launch(kernels::kPublishDraws, args.rows, args);
}

}  // namespace

std::vector<kernels::Family> sampler_families(const Problem& problem, const Target& target,
                                              Route route) {
  using kernels::Family;
  if (!problem.is_linear()) return {Family::kSampler};
  if (may_multiply_by_terms(problem, target))
    return {Family::kSampler, Family::kSampledSupports, Family::kTerms};
  if (!kernels::uses_wgmma(route)) return {Family::kSampler, Family::kSampledSupports};
  return {Family::kSampler, Family::kSampledSupports, Family::kSamplerLogits,
          Family::kSamplerScores, Family::kScoreRows};
}

void run_sampler(Steps& steps) {
  const int tokens = steps.call.shape.tokens;
  if (abi::i64* status = steps.call.status(); tokens == 0 && status != nullptr)
    steps.keep(steps.device.fill(status, 0, sizeof(*status), steps.stream));
  for (int first = 0; first < tokens; first += steps.schedule.chunk_rows) {
    const abi::RowList rows = part_of(steps.live_rows(), first, steps.schedule.chunk_rows);
    const abi::DrawArgs args = draw_args(steps, rows);
    if (steps.problem.is_linear()) {
      draw_from_head(steps, rows, args);
    } else {
      weigh_and_draw(steps, args);
    }
  }
}

}  // namespace grpojit::head
