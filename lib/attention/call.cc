#include "lib/attention/call.h"

#include "lib/attention/hopper.h"
#include "lib/attention/portable.h"

namespace grpojit::attention {

absl::StatusOr<op::Plan> Call::plan(const jit::DeviceInfo& device,
                                    const op::Constraints& constraints) const {
  const Route route = constraints.route;
  if (route != Route::kAuto && route != Route::kPortable && route != Route::kFused)
    return invalid(form.operation, " has no ", name_of(route), " route");
  const std::string why_not = why_not_hopper(*this, device.target);
  if (route == Route::kFused && !why_not.empty())
    return invalid(form.operation, " cannot take the fused route: ", why_not);
  op::Plan plan{.operation = form.operation,
                .problem = {.text = concat(form.operation, " heads=", form.heads)},
                .tokens = args.tokens,
                .tokens_at_once = args.tokens,
                .choices = form};
  const size_t limit = std::min(constraints.limit, constraints.workspace);
  if (route != Route::kPortable && why_not.empty()) {
    list_hopper_steps(*this, device, limit, plan);
  } else {
    list_portable_steps(*this, plan);
  }
  if (plan.bytes[op::kWorkspace] > limit) {
    return absl::ResourceExhaustedError(concat(form.operation, " needs at least ",
                                               plan.bytes[op::kWorkspace],
                                               " bytes of workspace, and may have ", limit));
  }
  GRPOJIT_RETURN_IF_ERROR(op::check_plan(plan));
  return plan;
}

bool Call::is_like(const op::Plan& plan) const {
  const auto* planned = std::any_cast<Form>(&plan.choices);
  return planned != nullptr && *planned == form && plan.tokens == args.tokens;
}

absl::StatusOr<op::Plan> Call::fit(const op::Plan& larger, const jit::DeviceInfo& device) const {
  const auto* hopper = std::any_cast<HopperProblem>(&larger.problem.constants);
  Call alike = *this;
  alike.form.hopper.one_pass &= hopper != nullptr && hopper->one_pass;
  GRPOJIT_ASSIGN_OR_RETURN(
      op::Plan own,
      alike.plan(device, {.route = hopper != nullptr ? Route::kFused : Route::kPortable}));
  if (own.problem.text != larger.problem.text) {
    return invalid("the plan is for '", larger.problem.text, "', and the call is '",
                   own.problem.text, "'");
  }
  if (args.tokens > larger.tokens)
    return invalid("the plan is for up to ", larger.tokens, " tokens, and q has ", args.tokens);
  return own;
}

std::optional<PrewarmProblem> Call::model() const {
  const HopperProblem& problem = form.hopper;
  if (!problem.has_kernels()) return std::nullopt;
  return PrewarmProblem{.dtype = problem.dtype,
                        .head_size = problem.head_size,
                        .value_size = problem.value_size,
                        .windowed = problem.windowed,
                        .capped_attention = problem.capped};
}

}  // namespace grpojit::attention
