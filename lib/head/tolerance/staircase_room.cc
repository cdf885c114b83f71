#include "lib/head/tolerance/staircase_room.h"

#include "lib/head/routes.h"

namespace grpojit::head {
namespace {

// Each band is a call of the matrix library, so it gets few.
constexpr int kLibraryRowBands = 8;
constexpr int kLibraryColumnBands = 16;
// One stack of tiles of the Hopper GEMM.
constexpr int kStackRows = 256;
// Each chunk sorts the weight and adds to the fp32 sums, which a smaller one does not repay.
constexpr int kLeastGpuChunkRows = 2048;

bool may_shrink_chunks(const Choices& choices, const Target& target) {
  const auto& [request, problem, exact, wanted, limit, allow_tf32] = choices;
  if (needs_one_chunk(problem) || is_lean(wanted)) return false;
  if (target.is_gpu) return uses_wgmma(exact.route);
  return exact.route == Route::kPortable && !problem.objective.needs_sequence &&
         (exact.chunk_rows >= request.shape.tokens || exact.chunk_rows % jit::kHostLogitRows == 0);
}

}  // namespace

bool repays_sorting(const Problem& problem, const Shape& shape, const Target& target) {
  const double rows = std::max(shape.tokens, 1);
  const double logits = rows * problem.vocab;
  // Costs are in a GEMM's multiply-adds for each logit. A peaked policy saves about this share.
  constexpr double kShareSaved = 0.75;
  const double saved =
      kShareSaved * problem.hidden * ((problem.grad_input ? 1 : 0) + (problem.grad_weight ? 1 : 0));
  if (!target.is_gpu) {
    constexpr double kSortingOnCpu = 280;
    // A trial of this size loses only milliseconds, and its user wants to see the effect.
    constexpr double kTrialLogits = 1 << 23;
    return saved > kSortingOnCpu || logits < kTrialLogits;
  }
  // As measured on Hopper.
  constexpr double kSortingScores = 1100;
  constexpr double kSortingEachWeight = 330;
  constexpr double kLaunches = 2e10;
  return saved > kSortingScores + kSortingEachWeight * problem.hidden / rows + kLaunches / logits;
}

StairBands stair_bands(const Problem& problem, const Target& target, Route route, int rows) {
  if (!uses_library(target, route))
    return {.rows = kStackRows, .groups = kStackRows / abi::kGroupColumns};
  return {
      .rows = abi::round_up(abi::ceil_div(std::max(rows, 1), kLibraryRowBands), abi::kCutRowStep),
      .groups = abi::ceil_div(problem.vocab, abi::kGroupColumns * kLibraryColumnBands)};
}

abi::StairRoom take_staircase(op::Arena& arena, const Problem& problem, const Target& target,
                              const Schedule& schedule) {
  const abi::StairArgs sizes{.rows = {.limit = schedule.chunk_rows}, .vocab = problem.vocab};
  const int64_t rows = abi::round_up(schedule.chunk_rows, abi::kCutRowStep);
  const int64_t columns = sizes.columns();
  const int groups = sizes.groups();
  const int band_groups = stair_bands(problem, target, schedule.route, 0).groups;
  const int band_columns = std::max(band_groups * abi::kGroupColumns, abi::kProbeColumns);
  const DType operand = operand_dtype(problem, target);
  return {.state = arena.take<abi::StairState>(1),
          .mean_weight = arena.take<float>(abi::round_up(problem.hidden, abi::kGroupColumns)),
          .term_norms = arena.take<float>(sizes.slices() * columns),
          .energies = arena.take<float>(sizes.slices() * columns),
          .own_slices = arena.take<int>(columns),
          .column_keys = arena.take<abi::u32>(columns),
          .places = arena.take<abi::u16>(columns),
          .group_keys = arena.take<abi::u32>(groups),
          .group_positions = arena.take<int>(groups),
          .ids = arena.take<int>(columns),
          .distances = arena.take<float>(columns),
          .weight_cuts = arena.take<int>(abi::round_up(groups, band_groups)),
          .probe_norms = arena.take<float>(abi::kProbeColumns),
          .rows = arena.take<abi::StairRow>(rows),
          .row_keys = arena.take<abi::u32>(rows),
          .source_rows = arena.take<int>(rows),
          .tokens = arena.take<int>(rows),
          .scales = arena.take<float>(rows),
          .least_norms = arena.take<float>(rows),
          .hidden_cuts = arena.take<int>(rows / abi::kCutRowStep),
          .sums = arena.take<abi::TailSums>(problem.grad_input ? groups * rows : 0),
          .tails = arena.take<abi::TailSums>(problem.grad_input ? abi::kCutLevels * rows : 0),
          .row_pitch = static_cast<int>(rows),
          .gradient = arena.take_matrix(schedule.chunk_rows, abi::kMassColumns + columns, operand),
          .weight = arena.take_matrix(problem.grad_input ? abi::kMassColumns + columns : 0,
                                      problem.hidden, operand),
          .band = arena.take_matrix(problem.grad_weight ? band_columns : 0, problem.hidden,
                                    DType::kFloat32)};
}

Schedule with_staircase(const Choices& choices, const jit::DeviceInfo& device,
                        const Budget& budget) {
  const Problem& problem = choices.problem;
  const Shape& shape = choices.request.shape;
  const Schedule& exact = choices.schedule;
  const Target& target = device.target;
  if (!wants_staircase(problem) || exact.sparse_entries > 0 || exact.route == Route::kDirect ||
      (choices.wanted == Route::kAuto && !repays_sorting(problem, shape, target)))
    return exact;
  const auto fits = [&](const Schedule& schedule) {
    const Layout sizes = lay_out(problem, target, shape, schedule);
    return sizes.workspace_bytes <= budget.workspace &&
           sizes.workspace_bytes + sizes.saved_bytes <= budget.limit;
  };
  Schedule sorted = exact;
  sorted.staircase = true;
  if (!is_lean(exact.route) && fits(sorted)) return sorted;
  if (!may_shrink_chunks(choices, target)) return exact;

  const auto in_chunks_of = [&](int stacks) {
    return Schedule{.route = target.is_gpu ? Route::kFused : Route::kPortable,
                    .chunk_rows = std::min(stacks * kStackRows, shape.tokens),
                    .extra_scratch_bytes = exact.extra_scratch_bytes,
                    .staircase = true};
  };
  static_assert(kStackRows % jit::kHostLogitRows == 0);
  const int longest = problem.objective.needs_sequence ? shape.longest : 1;
  const int least =
      abi::ceil_div(std::max(target.is_gpu ? kLeastGpuChunkRows : 1, longest), kStackRows);
  const int all = abi::ceil_div(shape.tokens, kStackRows);
  if (least > all || !fits(in_chunks_of(least))) return exact;
  const int most = largest(least, all, [&](int stacks) { return fits(in_chunks_of(stacks)); });
  return in_chunks_of(std::max(abi::ceil_div(all, abi::ceil_div(all, most)), least));
}

}  // namespace grpojit::head
