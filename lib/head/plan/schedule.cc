#include "lib/head/plan/schedule.h"

#include <algorithm>
#include <climits>
#include <optional>

#include "lib/head/plan/schedule_search.h"

namespace grpojit::head {
namespace {

struct RoutePair {
  Route chunked;
  Route lean;
};

absl::StatusOr<RoutePair> routes_for(const Problem& problem, const Target& target, Route wanted,
                                     bool may_fuse) {
  if (!is_named(wanted) || wanted == Route::kDirect) {
    return invalid(problem.kind->name, " has no route '", name_of(wanted), "'");
  }
  const char* obstacle = wgmma_obstacle(problem, target);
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

std::optional<Schedule> choose_backward(const ScheduleSearch& search, const Shape& shape,
                                        RoutePair routes, Route wanted) {
  std::optional<Schedule> chunked;
  if (wanted != routes.lean) chunked = search.chunked(routes.chunked);
  if (wanted == routes.chunked || (chunked && chunked->chunk_rows == shape.tokens)) return chunked;
  const std::optional<Schedule> lean =
      search.lean(routes.lean, /*may_keep=*/wanted == Route::kAuto);
  return lean && (!chunked || search.cost(*lean) < search.cost(*chunked)) ? lean : chunked;
}

// A row with more entries than this is faster through the GEMMs. An entry reads a row of the weight
// for itself, where a GEMM shares each among many tokens.
int wide_support(const Problem& problem, const Target& target) {
  constexpr int kNarrowest = 256;
  return std::max(problem.vocab / (target.is_gpu ? 200 : 16), kNarrowest);
}

bool is_wider_than(const Shape& shape, int ids) {
  return shape.support_ids > int64_t{ids} * shape.tokens;
}

// The portable routes can read a wide row's entries from their fp32 logits. Only the device knows
// how much of a support is padding, so each row still takes whichever way suits it.
std::optional<Schedule> for_wide_supports(const ScheduleSearch& search, const Problem& problem,
                                          const Target& target, const Shape& shape) {
  int wide = wide_support(problem, target);
  if (!is_wider_than(shape, wide)) return std::nullopt;
  std::optional<Schedule> schedule =
      problem.has_gradient()
          ? choose_backward(search, shape, {Route::kPortable, Route::kPortableLean}, Route::kAuto)
          : search.forward_only(Route::kPortable);
  if (!schedule) return std::nullopt;
  // That width is against three GEMMs, and little memory may make it more.
  if (problem.has_gradient())
    wide = static_cast<int>(wide * std::max(search.cost(*schedule) / 3, 1.0));
  schedule->sparse_entries = wide;
  return schedule;
}

std::optional<Schedule> choose(const ScheduleSearch& search, const Problem& problem,
                               const Target& target, const Shape& shape, RoutePair routes,
                               Route wanted) {
  const bool differentiates = problem.has_gradient() || problem.saved;
  if (!problem.may_have_sparse_rows() || (wanted != Route::kAuto && wanted != Route::kSparse)) {
    return differentiates ? choose_backward(search, shape, routes, wanted)
                          : search.forward_only(routes.chunked);
  }
  std::optional<Schedule> wide;
  if (wanted == Route::kAuto) wide = for_wide_supports(search, problem, target, shape);
  if (wide && is_wider_than(shape, wide->sparse_entries)) return wide;
  const Route dense = dense_route(problem, target, Route::kSparse);
  std::optional<Schedule> schedule =
      differentiates ? search.lean(dense, /*may_keep=*/false) : search.forward_only(dense);
  if (!schedule) return wide;
  schedule->route = Route::kSparse;
  schedule->sparse_entries = INT_MAX;
  return schedule;
}

// The least limit that serves every backward of this forward which has no saved state.
size_t least_for_backward(const Problem& forward, const jit::DeviceInfo& device, const Shape& shape,
                          RoutePair routes, Route wanted) {
  Problem backward = with_every_gradient(forward);
  backward.saved = false;
  backward.extras = {};
  const Budget nothing{.limit = 0};
  const auto least = [&] {
    const ScheduleSearch search(backward, device, shape, nothing);
    choose(search, backward, device.target, shape, routes, wanted);
    return search.least_bytes();
  };
  // Under a support, a backward needs the vocabulary's entropy only if that has a gradient.
  backward.vocabulary_entropy = false;
  const size_t without_entropy = least();
  if (!forward.vocabulary_entropy || wanted == Route::kSparse) return without_entropy;
  backward.vocabulary_entropy = backward.vocabulary_entropy_gradient = true;
  return std::max(without_entropy, least());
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
      concat(given, ", but ", problem.kind->name, " of ", shape.tokens, " tokens needs at least ",
             least, " (", format_bytes(least), ")",
             wanted == Route::kAuto ? "" : concat(" on the ", name_of(wanted), " route")));
}

// A call with no GEMM has no choice of route.
absl::StatusOr<Schedule> direct_schedule(const Problem& problem, const jit::DeviceInfo& device,
                                         const Shape& shape, const Budget& budget) {
  if (problem.is_sampler()) {
    // Its rows go in chunks where their scratch memory would be large.
    const ScheduleSearch search(problem, device, shape, budget);
    if (const std::optional<Schedule> chunks = search.forward_only(Route::kDirect)) return *chunks;
    return too_little_memory(problem, shape, budget, search.least_bytes(), Route::kAuto);
  }
  const std::optional<Schedule> schedule = ScheduleSearch(problem, device, shape, budget).direct();
  // A call on logits does not say whether a backward will follow, so it always leaves room.
  Problem backward = problem;
  backward.grad_input |= !problem.is_linear();
  const size_t needed = schedule_bytes(backward, device, shape, {.chunk_rows = shape.tokens});
  if (schedule && needed <= budget.limit) return *schedule;
  return too_little_memory(problem, shape, budget, needed, Route::kAuto);
}

}  // namespace

absl::StatusOr<Schedule> choose_schedule(const Problem& problem, const jit::DeviceInfo& device,
                                         const Shape& shape, const Budget& budget, Route wanted) {
  if (!problem.is_linear()) return direct_schedule(problem, device, shape, budget);
  GRPOJIT_ASSIGN_OR_RETURN(const RoutePair routes,
                           routes_for(problem, device.target, wanted, budget.may_fuse));
  if (problem.saves_hidden_gradient && problem.is_backward())
    return direct_schedule(problem, device, shape, budget);
  if (wanted == Route::kSparse && !problem.may_have_sparse_rows()) {
    return invalid("the sparse route cannot run, since ",
                   problem.support ? "the entropy over the whole vocabulary has a gradient"
                                   : "there are no support_ids");
  }
  const ScheduleSearch search(problem, device, shape, budget);
  std::optional<Schedule> schedule = choose(search, problem, device.target, shape, routes, wanted);
  const size_t for_backward =
      budget.serves_backward ? least_for_backward(problem, device, shape, routes, wanted) : 0;
  if (!schedule || for_backward > budget.limit) {
    // A search that succeeded has stopped early, and has not seen its least.
    const size_t least = schedule ? for_backward : std::max(search.least_bytes(), for_backward);
    return too_little_memory(problem, shape, budget, least, wanted);
  }
  search.add_split_room(*schedule);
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
  if (!routes.ok() || ScheduleSearch(problem, device, shape, budget).chunked(routes->chunked))
    return false;
  // Chunks of fewer rows would spend their time reading the weight. A backward through the entropy
  // takes such chunks too, beside the state, so it fits wherever they do.
  const Problem saving = saving_hidden_gradient(problem);
  const std::optional<Schedule> chunks =
      ScheduleSearch(saving, device, shape, budget).chunked(routes->chunked);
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
  return ScheduleSearch(problem, device, shape, {}).total_bytes(schedule);
}

std::vector<Route> possible_routes(const Problem& problem, const Target& target) {
  if (!problem.is_linear()) return {Route::kDirect};
  if (problem.may_have_sparse_rows())
    return {Route::kSparse, Route::kPortable, Route::kPortableLean};
  const RoutePair routes = *routes_for(problem, target, Route::kAuto, true);
  if (!problem.has_gradient() && !problem.saved) return {routes.chunked};
  return {routes.chunked, routes.lean};
}

}  // namespace grpojit::head
