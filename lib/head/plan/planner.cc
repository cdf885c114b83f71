#include "lib/head/plan/planner.h"

#include "lib/head/plan/explanation.h"
#include "lib/head/plan/product_scratch.h"
#include "lib/head/plan/step_list.h"
#include "lib/head/tolerance/staircase_room.h"

namespace grpojit::head {
namespace {

// The problem of a call whose state holds a frozen head's hidden gradient. A backward that wants
// more than a multiple of that has to do without the state.
Problem with_hidden_gradient_saved(const Request& request) {
  Problem problem = request.problem;
  if (!problem.grad_weight && !problem.grad_bias && !problem.scored &&
      !request.facts.has_entropy_gradient)
    return saving_hidden_gradient(problem);
  problem.saved = !problem.is_backward();
  return problem;
}

// A frozen head whose scores do not fit saves its hidden gradient instead. What a filled state
// already holds is taken off the budget, since the search does not choose those bytes.
void settle_saved_state(Choices& choices, const jit::DeviceInfo& device, Budget& budget) {
  const auto& [asked, shape, facts] = choices.request;
  budget.serves_backward = facts.has_backward && !asked.saved;
  if (!asked.saved) return;
  const bool filled = facts.held != Saved::kNothing;
  const bool has_gradient =
      filled ? facts.held == Saved::kHiddenGradient
             : facts.frozen_head &&
                   prefers_hidden_gradient(asked, device, shape, budget, choices.wanted);
  if (has_gradient) choices.problem = with_hidden_gradient_saved(choices.request);
  if (!filled || choices.problem.saves_hidden_gradient) return;
  const int64_t each =
      has_gradient ? asked.hidden * int64_t{sizeof(float)} : kept_row_bytes(facts.kept_columns);
  const auto held = static_cast<size_t>(each * shape.tokens);
  if (held < budget.limit) budget.limit -= held;
  budget.has_kept_scores = !has_gradient && held > 0;
  if (!choices.problem.saved) budget.saved = SIZE_MAX;
}

}  // namespace

absl::StatusOr<Choices> make_choices(const Request& request, const jit::DeviceInfo& device,
                                     const op::Constraints& constraints) {
  Choices choices{.request = request,
                  .problem = request.problem,
                  .wanted = constraints.route,
                  .limit = constraints.limit,
                  .allow_tf32 = constraints.allow_tf32};
  Budget budget{constraints.limit, constraints.workspace, constraints.saved, constraints.may_fuse};
  settle_saved_state(choices, device, budget);
  const Route route = choices.follows_forward() ? request.facts.saved_route : choices.wanted;
  GRPOJIT_ASSIGN_OR_RETURN(choices.schedule,
                           choose_schedule(choices.problem, device, request.shape, budget, route));
  add_product_scratch(choices, device, budget);
  choices.schedule = with_staircase(choices, device, budget);
  return choices;
}

absl::StatusOr<op::Plan> list_steps(const Choices& choices, const jit::DeviceInfo& device) {
  StepList list(choices, device);
  choices.problem.kind->list_steps(list);
  op::Plan plan = std::move(list).finish();
  // A flaw here would be a silently wrong gradient, and the check costs microseconds.
  GRPOJIT_RETURN_IF_ERROR(op::check_plan(plan));
  return plan;
}

absl::StatusOr<op::Plan> plan_request(const Request& request, const jit::DeviceInfo& device,
                                      const op::Constraints& constraints) {
  GRPOJIT_ASSIGN_OR_RETURN(const Choices choices, make_choices(request, device, constraints));
  GRPOJIT_ASSIGN_OR_RETURN(op::Plan plan, list_steps(choices, device));
  const Problem& problem = choices.problem;
  const Route dense = dense_route(problem, device.target, plan.route);
  plan.problem = problem;
  plan.families = problem.kind->families(problem, device.target, plan.route);
  plan.uses_library = uses_library(device.target, dense);
  plan.tokens_at_once = is_lean(plan.route) ? request.shape.tokens : choices.schedule.chunk_rows;
  plan.explain = explain;
  return plan;
}

absl::StatusOr<op::Plan> fit_request(const Request& request, const op::Plan& larger,
                                     const jit::DeviceInfo& device) {
  const auto* planned = std::any_cast<Choices>(&larger.choices);
  Problem problem = request.problem;
  if (planned != nullptr) {
    const Facts& facts = request.facts;
    if (problem.saved && !planned->problem.saves_scores() &&
        (facts.frozen_head || facts.held == Saved::kHiddenGradient))
      problem = with_hidden_gradient_saved(request);
    // Only the vectorised row kernels and TMA rely on alignment.
    const bool relies = device.target.is_gpu && planned->problem.aligned &&
                        (!problem.is_linear() ||
                         uses_wgmma(dense_route(planned->problem, device.target, larger.route)));
    if (!relies) problem.aligned = planned->problem.aligned;
  }
  if (planned == nullptr || problem != planned->problem)
    return invalid("the plan is for '", larger.problem.text, "', and the call is '", problem.text(),
                   "'");
  const Shape& shape = request.shape;
  const Shape& most = planned->request.shape;
  if (shape.tokens > most.tokens || shape.sequences > std::max(most.tokens, most.sequences)) {
    return invalid("the plan is for up to ", most.tokens, " tokens, and the call has ",
                   shape.tokens, " in ", shape.sequences, " sequences");
  }
  Choices choices = *planned;
  choices.request = request;
  GRPOJIT_ASSIGN_OR_RETURN(choices.schedule, shrink_schedule(problem, shape, choices.schedule));
  return list_steps(choices, device);
}

}  // namespace grpojit::head
