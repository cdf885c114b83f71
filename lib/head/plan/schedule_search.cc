#include "lib/head/plan/schedule_search.h"

#include <algorithm>

namespace grpojit::head {
namespace {

using abi::ceil_div;

constexpr int kLeastRows = 16;
constexpr int kTileSide = 256;
// A forward gains nothing from larger chunks than fill this much workspace.
constexpr size_t kWgmmaForwardBytes = size_t{60} << 20;
constexpr size_t kPortableForwardBytes = size_t{512} << 20;
// Adding to fp32 sums costs a GEMM as much as this many more steps of its sum.
constexpr double kAccumulateSteps = 1000;
// Adding to the hidden gradient's sums costs a slab this wide about 1.5% of its time.
constexpr int kUsefulSlabColumns = 16384;
// With this many waves of split-K slices, any last wave of tiles can be made nearly full.
constexpr int64_t kSplitWaves = 4;

// Cuts `total` into as few parts of at most `most` as it can: even ones, of whole tiles.
int even_part(int total, int most) {
  if (most >= total) return total;
  if (most < kTileSide) return most;
  return abi::round_up(ceil_div(total, ceil_div(total, most / kTileSide * kTileSide)), kTileSide);
}

}  // namespace

Problem with_every_gradient(Problem problem) {
  problem.grad_input = problem.grad_weight = true;
  problem.grad_weight_fp32 = problem.dtype == DType::kFloat32;
  problem.grad_bias = problem.bias;
  problem.sums_grad_hidden = problem.sharded;
  return problem;
}

ScheduleSearch::ScheduleSearch(const Problem& problem, const jit::DeviceInfo& device,
                               const Shape& shape, const Budget& budget)
    : problem_(problem),
      device_(device),
      shape_(shape),
      budget_(budget),
      least_rows_(std::min(shape.tokens, kLeastRows)) {
  // A forward that saves its state must leave room for any backward, and both must take one route.
  if (problem.saves_scores()) backward_ = with_every_gradient(problem);
}

size_t ScheduleSearch::total_bytes(const Schedule& schedule) const {
  const Layout buffers = lay_out(sized(), device_.target, shape_, schedule);
  return buffers.workspace_bytes + buffers.saved_bytes;
}

std::optional<Schedule> ScheduleSearch::direct() const {
  return if_fits({.route = Route::kDirect, .chunk_rows = shape_.tokens});
}

std::optional<Schedule> ScheduleSearch::forward_only(Route route) const {
  std::optional<Schedule> schedule = if_fits({.route = route, .chunk_rows = least_rows_});
  if (schedule) grow_forward(*schedule);
  return schedule;
}

std::optional<Schedule> ScheduleSearch::chunked(Route route) const {
  if (const auto whole = if_fits({.route = route, .chunk_rows = shape_.tokens})) return whole;
  const bool by_sequence = problem_.objective.needs_sequence;
  const int least = by_sequence ? shape_.longest : least_rows_;
  if (needs_one_chunk(problem_) || least >= shape_.tokens ||
      !if_fits({.route = route, .chunk_rows = least}))
    return std::nullopt;
  const int most = largest(least, shape_.tokens - 1, [&](int rows) {
    return fits(
        {.route = route, .chunk_rows = rows, .split_tiles = vital_split_tiles(route, rows)});
  });
  if (!by_sequence) return Schedule{.route = route, .chunk_rows = even_part(shape_.tokens, most)};
  const int chunks = chunk_count(problem_, shape_, {.route = route, .chunk_rows = most});
  const int excess = largest(0, most - least, [&](int fewer) {
    return chunk_count(problem_, shape_, {.route = route, .chunk_rows = most - fewer}) == chunks;
  });
  return Schedule{.route = route, .chunk_rows = most - excess};
}

std::optional<Schedule> ScheduleSearch::lean(Route route, bool may_keep) const {
  const int least_columns = std::min(problem_.vocab, kTileSide);
  std::optional<Schedule> best = if_fits({.route = route,
                                          .chunk_rows = least_rows_,
                                          .slab_rows = shape_.tokens,
                                          .slab_columns = least_columns});
  if (best) {
    const Schedule keeping = may_keep && uses_wgmma(route) ? with_kept_scores(*best) : *best;
    grow_slab(*best);
    if (cost(keeping) < cost(*best)) best = keeping;
  }
  // Kept scores need all rows at once, and then leave their memory to the slabs.
  const bool is_settled = best && budget_.has_kept_scores;
  if (auto by_rows = if_fits({.route = route,
                              .chunk_rows = least_rows_,
                              .slab_rows = least_rows_,
                              .slab_columns = least_columns});
      by_rows && !is_settled && least_rows_ < shape_.tokens) {
    grow_square(*by_rows);
    if (!best || cost(*by_rows) < cost(*best)) best = by_rows;
  }
  if (best) grow_forward(*best);
  return best;
}

void ScheduleSearch::add_split_room(Schedule& schedule) const {
  const int useful = useful_split_tiles(schedule.route, schedule.chunk_rows);
  if (useful == 0) return;
  schedule.split_tiles = largest(0, useful, [&](int split_tiles) {
    schedule.split_tiles = split_tiles;
    return fits(schedule);
  });
}

double ScheduleSearch::cost(const Schedule& schedule) const {
  const auto product = [](int side) { return std::max(1.0, kBalancedRows / side); };
  const double hidden = sized().grad_input ? 1 : 0;
  const double weight = sized().grad_weight ? 1 : 0;
  if (!is_lean(schedule.route)) {
    const int rows = ceil_div(shape_.tokens, chunk_count(problem_, shape_, schedule));
    return (1 + hidden + weight) * product(rows) + weight * kAccumulateSteps / rows;
  }
  const bool by_rows = schedule.slab_rows < shape_.tokens;
  const double kept_share = static_cast<double>(schedule.kept_columns) / problem_.vocab;
  const double recomputes = by_rows ? std::max(hidden + weight, 1.0) : 1 - kept_share;
  const int columns = std::max(schedule.slab_columns, schedule.kept_columns);
  return 1 + (recomputes + hidden + weight) * product(std::min(schedule.slab_rows, columns)) +
         hidden * kAccumulateSteps / columns +
         (by_rows ? weight * kAccumulateSteps / schedule.slab_rows : 0);
}

int64_t ScheduleSearch::hidden_gradient_tiles(int rows) const {
  return int64_t{ceil_div(rows, abi::kSplitTileRows)} *
         ceil_div(problem_.hidden, abi::kSplitTileColumns);
}

int ScheduleSearch::useful_split_tiles(Route route, int rows) const {
  const int splits = abi::most_splits(ceil_div(problem_.vocab, abi::kBoxSide));
  if (!problem_.grad_input || route != Route::kFused || !device_.target.has_fused_gradients ||
      splits < 2)
    return 0;
  return static_cast<int>(std::min<int64_t>(hidden_gradient_tiles(rows) * splits,
                                            kSplitWaves * device_.multiprocessors));
}

// A chunk with less than a wave of tiles leaves most of the GPU idle unless they are split. So
// room for one wave comes before more rows, up to a quarter of the memory.
int ScheduleSearch::vital_split_tiles(Route route, int rows) const {
  if (hidden_gradient_tiles(rows) >= device_.multiprocessors) return 0;
  constexpr size_t kTileBytes = sizeof(float) * abi::kSplitTileRows * abi::kSplitTileColumns;
  const size_t affordable = std::min(budget_.limit, budget_.workspace) / 4 / kTileBytes;
  const int wave = std::min(useful_split_tiles(route, rows), device_.multiprocessors);
  return static_cast<int>(std::min<size_t>(wave, affordable));
}

bool ScheduleSearch::fits(const Schedule& schedule) const {
  const Layout buffers = lay_out(sized(), device_.target, shape_, schedule);
  const size_t total = buffers.workspace_bytes + buffers.saved_bytes;
  least_bytes_ = std::min(least_bytes_, total);
  if (total > budget_.limit || buffers.saved_bytes > budget_.saved) return false;
  if (buffers.workspace_bytes <= budget_.workspace) return true;
  // The caller's workspace is for this call alone, which may need less than the largest backward.
  return backward_ &&
         lay_out(problem_, device_.target, shape_, schedule).workspace_bytes <= budget_.workspace;
}

std::optional<Schedule> ScheduleSearch::if_fits(const Schedule& schedule) const {
  return fits(schedule) ? std::optional(schedule) : std::nullopt;
}

void ScheduleSearch::grow_forward(Schedule& schedule) const {
  const auto bytes = [&](int rows) {
    Problem forward = problem_.without_gradients();
    forward.saved = false;
    return lay_out(forward, device_.target, {}, {.route = schedule.route, .chunk_rows = rows})
        .workspace_bytes;
  };
  const bool fused = uses_wgmma(dense_route(problem_, device_.target, schedule.route));
  const size_t useful = fused ? kWgmmaForwardBytes : kPortableForwardBytes;
  const int most = largest(least_rows_, shape_.tokens, [&](int rows) {
    schedule.chunk_rows = rows;
    return (rows <= kTileSide || bytes(rows) <= useful) && fits(schedule);
  });
  schedule.chunk_rows = even_part(shape_.tokens, most);
}

// How long the persistent products take over slabs of this width, with their last waves part
// empty.
int64_t ScheduleSearch::wave_steps(int rows, int columns) const {
  const auto waves = [&](int64_t m, int64_t n) {
    return ceil_div<int64_t>(ceil_div<int64_t>(m, kTileSide) * ceil_div<int64_t>(n, kTileSide),
                             std::max(device_.multiprocessors / 2, 1));
  };
  const int hidden = problem_.hidden;
  const auto slab = [&](int width) {
    return waves(rows, width) * hidden + waves(width, hidden) * rows +
           waves(rows, hidden) * (width + static_cast<int>(kAccumulateSteps / 2));
  };
  const int rest = problem_.vocab % columns;
  return problem_.vocab / columns * slab(columns) + (rest > 0 ? slab(rest) : 0);
}

// Once the kept scores are spent, their memory holds the later slabs.
Schedule ScheduleSearch::with_kept_scores(Schedule schedule) const {
  const auto keep = [&](int blocks) {
    schedule.kept_columns = blocks * kTileSide;
    return fits(schedule);
  };
  keep(largest(0, problem_.vocab / kTileSide, keep));
  return schedule;
}

void ScheduleSearch::grow_slab(Schedule& schedule) const {
  const int useful = std::min(problem_.vocab, kUsefulSlabColumns);
  const int most = largest(std::min(schedule.slab_columns, useful), useful, [&](int columns) {
    schedule.slab_columns = columns;
    return fits(schedule);
  });
  schedule.slab_columns = most == problem_.vocab ? most : most / kTileSide * kTileSide;
  if (!uses_wgmma(schedule.route) || most == problem_.vocab) return;
  const int widest = schedule.slab_columns;
  constexpr int kWidthsTried = 8;
  for (int i = 1; i < kWidthsTried && i * kTileSide < widest; ++i) {
    const int columns = widest - i * kTileSide;
    if (wave_steps(schedule.slab_rows, columns) <
        wave_steps(schedule.slab_rows, schedule.slab_columns)) {
      schedule.slab_columns = columns;
    }
  }
}

void ScheduleSearch::grow_square(Schedule& schedule) const {
  const int least_columns = schedule.slab_columns;
  const auto resize = [&](int side) {
    schedule.slab_rows = side;
    schedule.slab_columns = std::clamp(side, least_columns, problem_.vocab);
    return fits(schedule);
  };
  const int most = largest(least_rows_, shape_.tokens - 1, resize);
  schedule.slab_rows = even_part(shape_.tokens, most);
  schedule.slab_columns = least_columns;
  grow_slab(schedule);
}

}  // namespace grpojit::head
