#include "lib/runtime/engine.h"

namespace grpojit {

absl::Status Plan::State::run(const Arguments& args, const Launch& launch) const {
  GRPOJIT_ASSIGN_OR_RETURN(const auto call, registry::check_call(args, op::Purpose::kRun));
  RecentPlans& recent = RecentPlans::of_this_thread();
  ReadyPlan fitted;
  if (const ReadyPlan* known = recent.find({serial}, *call)) {
    fitted = *known;
  } else {
    GRPOJIT_ASSIGN_OR_RETURN(op::Plan steps, call->fit(*plan, device->info()));
    fitted.plan = std::make_shared<op::Plan>(std::move(steps));
    recent.add({serial}, fitted);
  }
  calls->count(plan->route);
  return device->enter(launch.stream,
                       [&] { return op::execute(*call, *fitted.plan, *kernels, *device, launch); });
}

Status Plan::run(ArgsRef args, const Launch& launch) const {
  return at_boundary([&] { return to_public(state_->run(registry::flatten(args), launch)); });
}

size_t Plan::workspace_bytes() const { return state_->plan->bytes[op::kWorkspace]; }
size_t Plan::saved_bytes() const { return state_->plan->bytes[op::kSavedState]; }
size_t Plan::workspace_limit() const { return state_->limit; }
int64_t Plan::max_tokens() const { return state_->plan->tokens; }
Route Plan::route() const { return state_->plan->route; }
std::string Plan::explain() const {
  return state_->plan->explain(*state_->plan, state_->device->info());
}

}  // namespace grpojit
