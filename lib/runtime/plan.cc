#include <algorithm>

#include "lib/head/explanation.h"
#include "lib/head/saved_state.h"
#include "lib/ops/operations.h"
#include "lib/runtime/engine.h"

namespace grpojit {

absl::Status Plan::State::run(const Arguments& args, const Launch& launch) const {
  const State& plan = *this;
  head::Call call;
  GRPOJIT_RETURN_IF_ERROR(ops::describe_call(args, ops::Purpose::kRun, call));
  call.allow_tf32 = plan.options.allow_tf32;
  head::follow_saved_state(call, plan.problem);
  // Only the vectorised row kernels and TMA rely on alignment.
  const bool relies = plan.device->info().target.is_gpu && plan.problem.aligned &&
                      (!plan.problem.is_linear() ||
                       kernels::uses_wgmma(kernels::dense_route(
                           plan.problem, plan.device->info().target, plan.schedule.route)));
  if (!relies) call.problem.aligned = plan.problem.aligned;
  if (call.problem != plan.problem) {
    return invalid("the plan is for '", plan.problem.text(), "', and the call is '",
                   call.problem.text(), "'");
  }
  if (call.shape.tokens > plan.shape.tokens ||
      call.shape.sequences > std::max(plan.shape.tokens, plan.shape.sequences)) {
    return invalid("the plan is for up to ", plan.shape.tokens, " tokens, and the call has ",
                   call.shape.tokens, " in ", call.shape.sequences, " sequences");
  }
  GRPOJIT_ASSIGN_OR_RETURN(const head::Schedule schedule,
                           head::shrink_schedule(plan.problem, call.shape, plan.schedule));
  plan.calls->count(schedule.route);
  return plan.device->enter(launch.stream, [&] {
    return ops::execute(call, schedule, *plan.kernels, *plan.device, launch);
  });
}

Status Plan::run(ArgsRef args, const Launch& launch) const {
  return at_boundary([&] { return to_public(state_->run(ops::flatten(args), launch)); });
}

size_t Plan::workspace_bytes() const { return state_->workspace_bytes; }
size_t Plan::saved_bytes() const { return state_->saved_bytes; }
size_t Plan::workspace_limit() const { return state_->limit; }
int64_t Plan::max_tokens() const { return state_->shape.tokens; }
Route Plan::route() const { return state_->schedule.route; }

std::string Plan::explain() const {
  return head::explain_schedule(state_->problem, state_->device->info(), state_->shape,
                                state_->schedule, state_->limit, state_->options.route);
}

}  // namespace grpojit
