#include "lib/attention/call.h"

#include "lib/attention/portable.h"

namespace grpojit::attention {

absl::StatusOr<op::Plan> Call::plan(const jit::DeviceInfo& /*device*/,
                                    const op::Constraints& constraints) const {
  if (constraints.route != Route::kAuto && constraints.route != Route::kPortable)
    return invalid(form.operation, " has no ", name_of(constraints.route), " route");
  op::Plan plan{.operation = form.operation,
                .problem = {.text = concat(form.operation, " heads=", form.heads)},
                .tokens = args.tokens,
                .tokens_at_once = args.tokens,
                .choices = form};
  list_portable_steps(*this, plan);
  if (const size_t limit = std::min(constraints.limit, constraints.workspace);
      plan.bytes[op::kWorkspace] > limit) {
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
  GRPOJIT_ASSIGN_OR_RETURN(op::Plan own, plan(device, {}));
  if (own.problem.text != larger.problem.text) {
    return invalid("the plan is for '", larger.problem.text, "', and the call is '",
                   own.problem.text, "'");
  }
  if (args.tokens > larger.tokens)
    return invalid("the plan is for up to ", larger.tokens, " tokens, and q has ", args.tokens);
  return own;
}

}  // namespace grpojit::attention
