#include "lib/head/planner.h"

#include <algorithm>
#include <optional>

#include "lib/kernels/family.h"

namespace grpojit::head {
namespace {

using abi::ceil_div;
using kernels::is_lean;
using kernels::uses_wgmma;

constexpr int kLeastRows = 16;
constexpr int kTileSide = 256;
// A forward gains nothing from larger chunks than fill this much workspace.
constexpr size_t kWgmmaForwardBytes = size_t{60} << 20;
constexpr size_t kPortableForwardBytes = size_t{512} << 20;
// A product with fewer rows than this is bound by reading its other operand, and adding to fp32
// sums costs as much as this many more steps of the sum. Both follow from about 250 operations a
// byte.
constexpr double kBalancedRows = 256;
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

// A forward that saves its state must leave room for any backward, and both must take one route.
Problem with_every_gradient(Problem problem) {
  problem.grad_input = problem.grad_weight = true;
  problem.grad_weight_fp32 = problem.dtype == DType::kFloat32;
  problem.grad_bias = problem.bias;
  problem.sums_grad_hidden = problem.sharded;
  return problem;
}

// Ranks exchange statistics once, since their chunks need not agree.
bool needs_one_chunk(const Problem& problem) {
  return problem.saves_scores() || problem.sharded || problem.objective.entropy_quantile;
}

class Planner {
 public:
  Planner(const Problem& problem, const jit::DeviceInfo& device, const Shape& shape,
          const Budget& budget)
      : problem_(problem),
        device_(device),
        shape_(shape),
        budget_(budget),
        least_rows_(std::min(shape.tokens, kLeastRows)) {
    if (problem.saves_scores()) backward_ = with_every_gradient(problem);
  }

  size_t total_bytes(const Schedule& schedule) const {
    const Buffers buffers = lay_out(sized(), device_.target, shape_, schedule);
    return buffers.workspace_bytes + buffers.saved_bytes;
  }

  // The least memory of any schedule that was tried.
  size_t least_bytes() const { return least_bytes_; }

  std::optional<Schedule> direct() {
    return if_fits({.route = Route::kDirect, .chunk_rows = shape_.tokens});
  }

  std::optional<Schedule> forward_only(Route route) {
    std::optional<Schedule> schedule = if_fits({.route = route, .chunk_rows = least_rows_});
    if (schedule) grow_forward(*schedule);
    return schedule;
  }

  std::optional<Schedule> chunked(Route route) {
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

  std::optional<Schedule> lean(Route route, bool may_keep) {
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
    if (auto by_rows = if_fits({.route = route,
                                .chunk_rows = least_rows_,
                                .slab_rows = least_rows_,
                                .slab_columns = least_columns});
        by_rows && least_rows_ < shape_.tokens) {
      grow_square(*by_rows);
      if (!best || cost(*by_rows) < cost(*best)) best = by_rows;
    }
    if (best) grow_forward(*best);
    return best;
  }

  // Takes it from what the limit leaves over, so it never changes the route or the chunks.
  void add_split_room(Schedule& schedule) const {
    const int useful = useful_split_tiles(schedule.route, schedule.chunk_rows);
    schedule.split_tiles = largest(0, useful, [&](int split_tiles) {
      schedule.split_tiles = split_tiles;
      return fits(schedule);
    });
  }

  // In products of the whole batch.
  double cost(const Schedule& schedule) const {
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

 private:
  const Problem& sized() const { return backward_ ? *backward_ : problem_; }

  int64_t hidden_gradient_tiles(int rows) const {
    return int64_t{ceil_div(rows, abi::kSplitTileRows)} *
           ceil_div(problem_.hidden, abi::kSplitTileColumns);
  }

  int useful_split_tiles(Route route, int rows) const {
    const int splits = abi::most_splits(ceil_div(problem_.vocab, abi::kBoxSide));
    if (!problem_.grad_input || route != Route::kFused || !device_.target.has_fused_gradients ||
        splits < 2)
      return 0;
    return static_cast<int>(std::min<int64_t>(hidden_gradient_tiles(rows) * splits,
                                              kSplitWaves * device_.multiprocessors));
  }

  // A chunk with less than a wave of tiles leaves most of the GPU idle unless they are split. So
  // room for one wave comes before more rows, up to a quarter of the memory.
  int vital_split_tiles(Route route, int rows) const {
    if (hidden_gradient_tiles(rows) >= device_.multiprocessors) return 0;
    constexpr size_t kTileBytes = sizeof(float) * abi::kSplitTileRows * abi::kSplitTileColumns;
    const size_t affordable = std::min(budget_.limit, budget_.workspace) / 4 / kTileBytes;
    const int wave = std::min(useful_split_tiles(route, rows), device_.multiprocessors);
    return static_cast<int>(std::min<size_t>(wave, affordable));
  }

  bool fits(const Schedule& schedule) const {
    const Buffers own = lay_out(problem_, device_.target, shape_, schedule);
    if (own.workspace_bytes > budget_.workspace || own.saved_bytes > budget_.saved) return false;
    return (backward_ ? total_bytes(schedule) : own.workspace_bytes + own.saved_bytes) <=
           budget_.limit;
  }

  std::optional<Schedule> if_fits(const Schedule& schedule) {
    if (fits(schedule)) return schedule;
    least_bytes_ = std::min(least_bytes_, total_bytes(schedule));
    return std::nullopt;
  }

  void grow_forward(Schedule& schedule) const {
    const auto bytes = [&](int rows) {
      Problem forward = problem_.without_gradients();
      forward.saved = false;
      return lay_out(forward, device_.target, {}, {.route = schedule.route, .chunk_rows = rows})
          .workspace_bytes;
    };
    const bool fused = uses_wgmma(kernels::dense_route(problem_, device_.target, schedule.route));
    const size_t useful = fused ? kWgmmaForwardBytes : kPortableForwardBytes;
    const int most = largest(least_rows_, shape_.tokens, [&](int rows) {
      schedule.chunk_rows = rows;
      return (rows <= kTileSide || bytes(rows) <= useful) && fits(schedule);
    });
    schedule.chunk_rows = even_part(shape_.tokens, most);
  }

  // How long the persistent products take over slabs of this width, with their last waves part
  // empty.
  int64_t wave_steps(int rows, int columns) const {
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
  Schedule with_kept_scores(Schedule schedule) const {
    const auto keep = [&](int blocks) {
      schedule.kept_columns = blocks * kTileSide;
      return fits(schedule);
    };
    keep(largest(0, problem_.vocab / kTileSide, keep));
    return schedule;
  }

  void grow_slab(Schedule& schedule) const {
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

  void grow_square(Schedule& schedule) const {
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

  const Problem& problem_;
  std::optional<Problem> backward_;
  const jit::DeviceInfo& device_;
  const Shape& shape_;
  const Budget& budget_;
  int least_rows_;
  size_t least_bytes_ = SIZE_MAX;
};

struct RoutePair {
  Route chunked;
  Route lean;
};

absl::StatusOr<RoutePair> routes_for(const Problem& problem, const Target& target, Route wanted,
                                     bool may_fuse) {
  if (!is_named(wanted) || wanted == Route::kDirect) {
    return invalid(problem.op->name, " has no route '", name_of(wanted), "'");
  }
  const char* obstacle = kernels::wgmma_obstacle(problem, target);
  if (obstacle == nullptr && wanted == Route::kLean && !target.has_fused_gradients)
    obstacle = "the device is not a Hopper GPU";
  if (obstacle == nullptr && !may_fuse)
    obstacle = "`grpojit selftest` has not passed it on this model of device";
  if (uses_wgmma(wanted) && obstacle != nullptr) {
    return invalid("the ", name_of(wanted), " route cannot run, since ", obstacle);
  }
  if (obstacle == nullptr && (wanted == Route::kAuto || uses_wgmma(wanted))) {
    return RoutePair{.chunked = Route::kFused,
                     .lean = target.has_fused_gradients ? Route::kLean : Route::kPortableLean};
  }
  return RoutePair{.chunked = Route::kPortable, .lean = Route::kPortableLean};
}

const char* sparse_obstacle(const Problem& problem) {
  if (!problem.support) return "there are no support_ids";
  if (problem.vocabulary_entropy_gradient)
    return "the entropy over the whole vocabulary has a gradient";
  return nullptr;
}

std::optional<Schedule> choose_backward(Planner& planner, const Shape& shape, RoutePair routes,
                                        Route wanted) {
  std::optional<Schedule> chunked;
  if (wanted != routes.lean) chunked = planner.chunked(routes.chunked);
  if (wanted == routes.chunked || (chunked && chunked->chunk_rows == shape.tokens)) return chunked;
  const std::optional<Schedule> lean =
      planner.lean(routes.lean, /*may_keep=*/wanted == Route::kAuto);
  return lean && (!chunked || planner.cost(*lean) < planner.cost(*chunked)) ? lean : chunked;
}

absl::Status too_little_memory(const Problem& problem, const Shape& shape, const Budget& budget,
                               size_t least, Route wanted) {
  std::string given = concat("workspace_limit is ", budget.limit, " bytes");
  if (least <= budget.limit) {
    given = budget.workspace != SIZE_MAX ? concat("the workspace has ", budget.workspace, " bytes")
                                         : "";
    if (budget.saved != SIZE_MAX) {
      given += concat(given.empty() ? "" : " and ", "the saved state has ", budget.saved, " bytes");
    }
  }
  return absl::ResourceExhaustedError(
      concat(given, ", but ", problem.op->name, " of ", shape.tokens, " tokens needs at least ",
             least, " (", format_bytes(least), ")",
             wanted == Route::kAuto ? "" : concat(" on the ", name_of(wanted), " route")));
}

}  // namespace

absl::StatusOr<Schedule> plan_direct(const Problem& problem, const jit::DeviceInfo& device,
                                     const Shape& shape, const Budget& budget, Route /*wanted*/) {
  Planner planner(problem, device, shape, budget);
  if (const std::optional<Schedule> schedule = planner.direct()) return *schedule;
  return too_little_memory(problem, shape, budget, planner.least_bytes(), Route::kAuto);
}

absl::StatusOr<Schedule> plan_linear(const Problem& problem, const jit::DeviceInfo& device,
                                     const Shape& shape, const Budget& budget, Route wanted) {
  GRPOJIT_ASSIGN_OR_RETURN(const RoutePair routes,
                           routes_for(problem, device.target, wanted, budget.may_fuse));
  if (problem.saves_hidden_gradient && problem.is_backward())
    return plan_direct(problem, device, shape, budget, wanted);
  const char* obstacle = sparse_obstacle(problem);
  if (wanted == Route::kSparse && obstacle != nullptr)
    return invalid("the sparse route cannot run, since ", obstacle);
  Planner planner(problem, device, shape, budget);
  std::optional<Schedule> schedule;
  if (obstacle == nullptr && (wanted == Route::kAuto || wanted == Route::kSparse)) {
    // Its gradients take all rows at once, so only a dense forward has chunks.
    schedule = planner.forward_only(Route::kSparse);
  } else if (problem.has_gradient() || problem.saved) {
    schedule = choose_backward(planner, shape, routes, wanted);
  } else {
    schedule = planner.forward_only(routes.chunked);
  }
  if (!schedule) return too_little_memory(problem, shape, budget, planner.least_bytes(), wanted);
  planner.add_split_room(*schedule);
  return *schedule;
}

Problem saving_hidden_gradient(Problem problem) {
  problem = problem.without_gradients();
  problem.saves_hidden_gradient = problem.grad_input = true;
  return problem;
}

bool prefers_hidden_gradient(const Problem& problem, const jit::DeviceInfo& device,
                             const Shape& shape, const Budget& budget, Route wanted) {
  if (problem.sharded || problem.scored || is_lean(wanted)) return false;
  const absl::StatusOr<RoutePair> routes =
      routes_for(problem, device.target, wanted, budget.may_fuse);
  if (!routes.ok() || Planner(problem, device, shape, budget).chunked(routes->chunked))
    return false;
  // Chunks of fewer rows would spend their time reading the weight.
  const Problem saving = saving_hidden_gradient(problem);
  const std::optional<Schedule> chunks =
      Planner(saving, device, shape, budget).chunked(routes->chunked);
  return chunks && chunks->chunk_rows >= std::min<int>(shape.tokens, kBalancedRows * 3 / 4);
}

absl::StatusOr<Schedule> shrink_schedule(const Problem& problem, const Shape& shape,
                                         Schedule schedule) {
  schedule.chunk_rows = std::min(schedule.chunk_rows, shape.tokens);
  schedule.slab_rows = std::min(schedule.slab_rows, shape.tokens);
  if (cuts_between_sequences(problem, shape, schedule) && shape.longest > schedule.chunk_rows) {
    return invalid("the plan takes sequences of up to ", schedule.chunk_rows,
                   " positions, and the call's may have ", shape.longest);
  }
  return schedule;
}

size_t schedule_bytes(const Problem& problem, const jit::DeviceInfo& device, const Shape& shape,
                      const Schedule& schedule) {
  return Planner(problem, device, shape, {}).total_bytes(schedule);
}

std::vector<Route> possible_routes(const Problem& problem, const Target& target) {
  if (!problem.is_linear()) return {Route::kDirect};
  if (sparse_obstacle(problem) == nullptr) return {Route::kSparse};
  const RoutePair routes = *routes_for(problem, target, Route::kAuto, true);
  if (!problem.has_gradient() && !problem.saved) return {routes.chunked};
  return {routes.chunked, routes.lean};
}

}  // namespace grpojit::head
