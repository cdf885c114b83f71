// Every plan passes the checker, for random requests on every target. This needs no device.

#include <random>

#include "lib/head/plan/planner.h"
#include "lib/head/plan/step_list.h"
#include "lib/sampler/steps.h"
#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

class PlanSweep : public ::testing::TestWithParam<std::string> {
 protected:
  // Each power of two is as likely as the next.
  int below(int bits) { return 1 + static_cast<int>(random_() % (1U << random_() % bits)); }
  bool one_in(unsigned count) { return random_() % count == 0; }

  void want_gradients(head::Request& request) {
    head::Problem& problem = request.problem;
    problem.grad_weight = problem.is_linear() && !request.facts.frozen_head;
    problem.grad_input = !problem.grad_weight || !one_in(5);
    problem.grad_weight_fp32 =
        problem.grad_weight && (problem.dtype == DType::kFloat32 || one_in(3));
    problem.grad_bias = problem.grad_weight && problem.bias;
    problem.sums_grad_hidden = problem.sharded && problem.is_linear() && problem.grad_input;
    request.facts.lends_weight_gradient = problem.grad_weight && !one_in(5);
    request.facts.weight_gradient_offset =
        request.facts.lends_weight_gradient && one_in(3) ? 16 * below(4) : 0;
  }

  head::Request random_request(const head::OperationKind& kind) {
    head::Request request{
        .problem = {.kind = &kind, .vocab = one_in(2) ? below(19) : 30000 + below(18)}};
    head::Problem& problem = request.problem;
    problem.dtype = one_in(3) ? static_cast<DType>(random_() % 3) : DType::kBFloat16;
    problem.aligned = !one_in(8);
    const int sequences = below(7);
    const int positions = below(14);
    request.shape = {sequences * positions, sequences, positions};
    if (problem.is_linear()) problem.hidden = 8 * (one_in(2) ? below(11) : 64 + below(10));
    problem.bias = problem.is_linear() && one_in(3);
    if (problem.is_sampler()) return request;

    problem.has_tolerance = problem.is_linear() && one_in(4);
    problem.sharded = one_in(6);
    problem.support = one_in(6);
    problem.vocabulary_entropy = problem.support && one_in(2);
    problem.scored = !problem.is_loss() && one_in(6);
    problem.extras.mean_logits = one_in(6);
    request.shape.ranks = problem.sharded ? 1 + below(4) : 0;
    request.shape.support_ids = problem.support ? request.shape.tokens * below(9) : 0;
    request.shape.score_ids = problem.scored ? request.shape.tokens * below(6) : 0;
    request.facts.frozen_head = one_in(4);
    request.facts.has_backward = problem.is_linear() && !problem.is_loss();
    problem.saved = request.facts.has_backward && !problem.support;
    if (!problem.is_loss()) return request;
    problem.objective = must(form_of({}, false));
    problem.objective.needs_sequence = one_in(3);
    problem.objective.entropy_quantile = one_in(8);
    want_gradients(request);
    return request;
  }

  head::Request backward_of(const head::Choices& forward) {
    head::Request request = forward.request;
    head::Problem& problem = request.problem;
    problem.kind =
        problem.is_linear() ? &head::kLinearLogprobsBackwardKind : &head::kLogprobsBackwardKind;
    problem.extras = {};
    problem.vocabulary_entropy_gradient = problem.vocabulary_entropy &=
        forward.wanted != Route::kSparse;
    want_gradients(request);
    request.facts.has_backward = false;
    request.facts.has_entropy_gradient = problem.vocabulary_entropy || one_in(4);
    if (!problem.saved) return request;
    request.facts.held = saved_by(forward);
    request.facts.saved_route = forward.schedule.route;
    request.facts.kept_columns = forward.schedule.kept_columns;
    return request;
  }

  // The planner runs the checker on each plan, and fails with what that finds.
  op::Plan checked_plan(const head::Request& request, const op::Constraints& constraints) {
    SCOPED_TRACE(concat(request.problem.text(), " of ", request.shape.tokens, " tokens in ",
                        constraints.limit));
    const op::Plan plan = must(head::plan_request(request, device_, constraints));
    EXPECT_OK(op::check_plan(plan));
    EXPECT_LE(plan.bytes[op::kWorkspace], constraints.limit);
    for (const op::Value& value : plan.values) {
      if (value.name == head::kKeptValue && head::is_lean(plan.route))
        ++kept_in_[value.region.space];
      if (value.name == head::kSlabValue) ++slabs_in_[value.region.space];
    }
    head::Request smaller = request;
    smaller.shape.longest = 1 + static_cast<int>(random_() % request.shape.longest);
    smaller.shape.tokens = smaller.shape.longest * smaller.shape.sequences;
    const op::Plan fitted = must(head::fit_request(smaller, plan, device_));
    EXPECT_LE(fitted.bytes[op::kWorkspace], plan.bytes[op::kWorkspace]);
    return plan;
  }

  const jit::DeviceInfo device_{"a card", must(parse_target(GetParam())), 132};
  std::mt19937 random_{3};
  std::array<int, op::kSpaces> kept_in_{};
  std::array<int, op::kSpaces> slabs_in_{};
};

TEST_P(PlanSweep, NoLiveValuesOverlapAndAllFit) {
  const head::OperationKind* const kinds[] = {
      &head::kLinearGrpoLossKind, &head::kLinearGrpoLossKind, &head::kLinearLogprobsKind,
      &head::kLinearLogprobsKind, &head::kGrpoLossKind,       &head::kLogprobsKind,
      &sampler::kSampleKind,      &sampler::kLinearSampleKind};
  for (size_t i = 0; i < 4000 && !HasFailure(); ++i) {
    const head::Request request = random_request(*kinds[i % std::size(kinds)]);
    const std::vector<Route> routes = head::possible_routes(request.problem, device_.target);
    op::Constraints constraints{
        .limit = 0, .route = one_in(3) ? routes[random_() % routes.size()] : Route::kAuto};
    const size_t least = least_in(head::make_choices(request, device_, constraints).status());
    constraints.limit = one_in(8) ? least : least + (size_t{1} << 12) * below(23);
    const op::Plan plan = checked_plan(request, constraints);
    if (request.problem.kind->task == head::OperationKind::Task::kForward)
      checked_plan(backward_of(std::any_cast<head::Choices>(plan.choices)), constraints);
  }
  // The sweep must reach every place where the lean routes put scores.
  EXPECT_GT(slabs_in_[op::kWorkspace], 0);
  EXPECT_GT(slabs_in_[op::kLentOutput], 0);
  if (!device_.target.has_fused_gradients) return;
  for (const int count : kept_in_) EXPECT_GT(count, 0);
  EXPECT_GT(slabs_in_[op::kSavedState], 0);
}

INSTANTIATE_TEST_SUITE_P(, PlanSweep,
                         ::testing::Values("host", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100",
                                           "sm_103", "sm_120"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace grpojit::test
