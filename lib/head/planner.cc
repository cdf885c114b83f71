#include "lib/head/planner.h"

#include <algorithm>
#include <optional>

#include "lib/head/schedule_search.h"
#include "lib/kernels/family.h"

namespace grpojit::head {
namespace {

using kernels::is_lean;
using kernels::uses_wgmma;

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

std::optional<Schedule> choose_backward(const ScheduleSearch& search, const Shape& shape,
                                        RoutePair routes, Route wanted) {
  std::optional<Schedule> chunked;
  if (wanted != routes.lean) chunked = search.chunked(routes.chunked);
  if (wanted == routes.chunked || (chunked && chunked->chunk_rows == shape.tokens)) return chunked;
  const std::optional<Schedule> lean =
      search.lean(routes.lean, /*may_keep=*/wanted == Route::kAuto);
  return lean && (!chunked || search.cost(*lean) < search.cost(*chunked)) ? lean : chunked;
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
  const ScheduleSearch search(problem, device, shape, budget);
  if (const std::optional<Schedule> schedule = search.direct()) return *schedule;
  return too_little_memory(problem, shape, budget, search.least_bytes(), Route::kAuto);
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
  const ScheduleSearch search(problem, device, shape, budget);
  std::optional<Schedule> schedule;
  if (obstacle == nullptr && (wanted == Route::kAuto || wanted == Route::kSparse)) {
    // Its gradients take all rows at once, so only a dense forward has chunks.
    schedule = search.forward_only(Route::kSparse);
  } else if (problem.has_gradient() || problem.saved) {
    schedule = choose_backward(search, shape, routes, wanted);
  } else {
    schedule = search.forward_only(routes.chunked);
  }
  if (!schedule) return too_little_memory(problem, shape, budget, search.least_bytes(), wanted);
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
  // Chunks of fewer rows would spend their time reading the weight.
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
  if (sparse_obstacle(problem) == nullptr) return {Route::kSparse};
  const RoutePair routes = *routes_for(problem, target, Route::kAuto, true);
  if (!problem.has_gradient() && !problem.saved) return {routes.chunked};
  return {routes.chunked, routes.lean};
}

}  // namespace grpojit::head
