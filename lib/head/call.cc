#include "lib/head/call.h"

#include "lib/head/plan/planner.h"
#include "lib/head/plan/saved_bound.h"
#include "lib/head/run/saved_state.h"
#include "lib/head/run/steps.h"

namespace grpojit::head {

absl::StatusOr<op::Plan> Call::plan(const jit::DeviceInfo& device,
                                    const op::Constraints& constraints) const {
  return plan_request(*this, device, constraints);
}

bool Call::is_like(const op::Plan& plan) const {
  const auto* choices = std::any_cast<Choices>(&plan.choices);
  return choices != nullptr && choices->request == *this;
}

absl::StatusOr<op::Plan> Call::fit(const op::Plan& larger, const jit::DeviceInfo& device) const {
  return fit_request(*this, larger, device);
}

absl::Status Call::walk(const op::Run& run) const {
  op::Run lending = run;
  if (run.plan.bytes[op::kLentOutput] > 0)
    lending.memory[op::kLentOutput] =
        fields[tensor::kGradWeight].data - facts.weight_gradient_offset;
  Steps steps(lending);
  if (steps.problem.saved && problem.is_backward())
    GRPOJIT_RETURN_IF_ERROR(check_saved_state(*this, steps.choices));
  steps.walk(run.plan.steps);
  if (steps.problem.saved) record_saved_state(*this, steps.choices, steps.ok());
  return steps.status();
}

absl::StatusOr<op::SavedBound> Call::bound_saved_state(const jit::DeviceInfo& device,
                                                       const op::Constraints& constraints) const {
  op::Constraints assumed = constraints;
  // Where the fused route may yet be closed, the portable one's larger state serves either.
  if (device.target.fused_needs_proof && !uses_wgmma(constraints.route)) assumed.may_fuse = false;
  return head::bound_saved_state(*this, device, assumed);
}

std::optional<PrewarmProblem> Call::model() const {
  return PrewarmProblem{.vocab = problem.vocab,
                        .hidden = problem.hidden,
                        .dtype = problem.dtype,
                        .bias = problem.bias,
                        .softcap = problem.softcap,
                        .objective = objective_covering(problem.objective)};
}

std::unique_ptr<op::Call> Call::fused_trial(const Target& target) const {
  // A backward follows its forward's route.
  if (!problem.is_linear() || wgmma_obstacle(problem, target) != nullptr ||
      facts.held == Saved::kScores || facts.held == Saved::kStatistics)
    return nullptr;
  auto trial = std::make_unique<Call>(*this);
  // A sampler takes the route of the call that must reproduce its log-probs.
  if (problem.is_sampler()) trial->problem.kind = &kLinearLogprobsKind;
  return trial;
}

}  // namespace grpojit::head
