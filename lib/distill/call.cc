#include "lib/distill/call.h"

#include <absl/hash/hash.h>

#include "lib/distill/steps.h"

namespace grpojit::distill {

absl::StatusOr<op::Plan> Call::plan(const jit::DeviceInfo& device,
                                    const op::Constraints& constraints) const {
  const Route own = request.problem.is_linear() ? Route::kPortable : Route::kDirect;
  if (own == Route::kPortable && constraints.route != Route::kAuto && constraints.route != own)
    return invalid(request.problem.kind->name, " has no ", name_of(constraints.route), " route");
  GRPOJIT_ASSIGN_OR_RETURN(const Schedule schedule,
                           choose_schedule(request, device.target, constraints));
  op::Plan plan = list_steps({request, schedule, constraints.allow_tf32}, device.target);
  plan.route = own;
  GRPOJIT_RETURN_IF_ERROR(op::check_plan(plan));
  return plan;
}

bool Call::is_like(const op::Plan& plan) const {
  const auto* choices = std::any_cast<Choices>(&plan.choices);
  return choices != nullptr && choices->request == request;
}

absl::StatusOr<op::Plan> Call::fit(const op::Plan& larger, const jit::DeviceInfo& device) const {
  if (const std::string text = text_of(request); text != larger.problem.text)
    return invalid("the plan is for '", larger.problem.text, "', and the call is '", text, "'");
  if (tokens() > larger.tokens)
    return invalid("the plan is for up to ", larger.tokens, " tokens, and the call has ", tokens());
  return plan(device,
              {.workspace = larger.bytes[op::kWorkspace],
               .saved = request.problem.is_backward() ? SIZE_MAX : larger.bytes[op::kSavedState],
               .allow_tf32 = std::any_cast<Choices>(&larger.choices)->allow_tf32});
}

absl::StatusOr<op::SavedBound> Call::bound_saved_state(const jit::DeviceInfo& device,
                                                       const op::Constraints& constraints) const {
  return bound_state(request, device.target, constraints);
}

uint64_t Call::fingerprint() const {
  const head::Problem& problem = request.problem;
  const auto side = [&](int i) {
    return std::tie(sides[i].softcap, sides[i].transform.exponent, sides[i].transform.cap_scale);
  };
  return absl::HashOf(
      std::tie(request.shape.tokens, request.shape.sequences, request.shape.ranks, problem.vocab,
               problem.hidden, problem.dtype, problem.bias, request.teacher_hidden,
               request.teacher_bias, request.has_targets, student.shard.first_id, divergence.kind,
               divergence.shares[abi::kTeacher]),
      side(abi::kStudent), side(abi::kTeacher));
}

absl::Status Call::walk(const op::Run& run) const {
  SavedState* saved = student.saved;
  const bool is_backward = request.problem.is_backward();
  if (saved != nullptr && is_backward) {
    if (request.held == Held::kNothing)
      return invalid("no call of linear_divergence has filled the saved state");
    if (saved->contents[kFingerprintWord] != fingerprint())
      return invalid("the saved state is from a forward call with other shapes or settings");
  }
  Steps steps(run);
  steps.walk(run.plan.steps);
  if (saved == nullptr) return steps.status();
  // A backward uses up the gradient.
  Held held = steps.schedule.has_saved_gradient && !is_backward ? Held::kGradient : Held::kResults;
  if (!steps.ok() && !is_backward) held = Held::kNothing;
  saved->contents[kHeldWord] = kHeldMark + static_cast<uint64_t>(held);
  saved->contents[kFingerprintWord] = fingerprint();
  return steps.status();
}

}  // namespace grpojit::distill
