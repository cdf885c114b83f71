#include "lib/head/sampler.h"

#include "lib/head/library_products.h"
#include "lib/head/schedule_search.h"
#include "lib/head/wgmma_products.h"

namespace grpojit::head {
namespace {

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
          .swept = may_sweep(call),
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
  if (!filters_every_row(args.filters))
    steps.launch(kernels::kScoreBySums, args.rows, {.draw = args, .rows = products.row_args(rows)});
}

void draw_from_head(Steps& steps, const abi::RowList& rows, const abi::DrawArgs& args) {
  steps.launch(kernels::kStageHead, args.staged_rows, args);
  if (args.fused) {
    draw_on_fused_route(steps, rows, args);
  } else {
    LibraryProducts(steps).logits_product(args.staged_hidden, args.logits, args.rows,
                                          {.columns = steps.problem.vocab});
    weigh_and_draw(steps, args);
  }
  if (args.samples.support_ids.width == 0) return;
  steps.launch(kernels::kDotSupports, int64_t{args.rows} * args.teams_per_support, args);
  steps.launch(kernels::kScoreByDots, args.rows, args);
}

}  // namespace

absl::StatusOr<Schedule> plan_sample(const Problem& problem, const jit::DeviceInfo& device,
                                     const Shape& shape, const Budget& budget, Route wanted) {
  if (const std::optional<Schedule> schedule =
          ScheduleSearch(problem, device, shape, budget).forward_only(Route::kDirect))
    return *schedule;
  return plan_direct(problem, device, shape, budget, wanted);  // It says what is missing.
}

std::vector<kernels::Family> sampler_families(const Problem& problem, const Target& target,
                                              Route route) {
  using kernels::Family;
  std::vector families{Family::kSampler, Family::kSamplerMasses};
  if (abi::is_worth_sweeping(problem.vocab)) families.push_back(Family::kSamplerSweeps);
  if (!problem.is_linear()) return families;
  families.push_back(Family::kSampledSupports);
  if (may_multiply_by_terms(problem, target)) {
    families.push_back(Family::kTerms);
  } else if (kernels::uses_wgmma(route)) {
    families.insert(families.end(), {Family::kSamplerLogits, Family::kSamplerScores});
  }
  return families;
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
