#include "lib/head/plan/step_list.h"

namespace grpojit::head {
namespace {

// A backward may be planned before its forward has run.
Saved held_for(const Choices& choices) {
  if (!choices.problem.saved || !choices.problem.is_backward()) return Saved::kNothing;
  const Saved held = choices.request.facts.held;
  return held == Saved::kNothing || choices.problem.saves_hidden_gradient ? saved_by(choices)
                                                                          : held;
}

// How many scores a lean backward finds is for its forward to say.
Schedule with_forwards_scores(const Choices& choices) {
  Schedule schedule = choices.schedule;
  const Facts& facts = choices.request.facts;
  if (choices.problem.saves_scores() && facts.held != Saved::kNothing)
    schedule.kept_columns = facts.kept_columns;
  return schedule;
}

op::Region lent_region(const Choices& choices, Route route) {
  const Problem& problem = choices.problem;
  const Facts& facts = choices.request.facts;
  if (!facts.lends_weight_gradient || facts.is_all_padding || !is_lean(route)) return {};
  return {.space = op::kLentOutput,
          .offset = facts.weight_gradient_offset,
          .rows = problem.vocab,
          .columns = problem.hidden,
          .pitch =
              problem.hidden * size_of(problem.grad_weight_fp32 ? DType::kFloat32 : problem.dtype)};
}

}  // namespace

StepList::StepList(const Choices& choices, const jit::DeviceInfo& device)
    : choices(choices),
      problem(choices.problem),
      shape(choices.request.shape),
      schedule(choices.schedule),
      device(device),
      route(dense_route(problem, device.target, schedule.route)),
      held(held_for(choices)),
      layout(lay_out(problem, device.target, shape, with_forwards_scores(choices))),
      weight_gradient(lent_region(choices, route)),
      rows(shape.tokens),
      slab{.columns = problem.vocab} {
  constexpr size_t kUsualSteps = 24;
  plan_.steps.reserve(kUsualSteps);
  plan_.values.reserve(kUsualSteps);
  // `Steps` finds them as the first two values.
  for (const op::Region& tables : layout.tables) define("the tables", tables, op::kThroughout);
  if (weight_gradient.offset > 0) {
    define("what lies before grad_weight",
           {.space = op::kLentOutput, .rows = 1, .pitch = weight_gradient.offset}, op::kThroughout);
  }
}

int StepList::define(std::string_view name, const op::Region& region, op::Lifetime lifetime) {
  if (region.pitch == 0) return op::kNoValue;
  plan_.values.push_back({name, region, lifetime});
  return static_cast<int>(plan_.values.size()) - 1;
}

int StepList::define_saved(std::string_view name, const op::Region& region, bool is_filled) {
  const bool is_output = region.space == op::kSavedState && !problem.is_backward();
  return define(name, region, is_filled ? op::kInput : (is_output ? op::kOutput : op::kTemporary));
}

int StepList::define_weight_gradient(Slab columns) {
  op::Region region = weight_gradient;
  region.offset += columns.first * region.pitch;
  region.rows = columns.columns;
  return define("grad_weight", region, op::kOutput);
}

void StepList::add(op::Action action, Uses uses) {
  op::Step& step = plan_.steps.emplace_back(op::Step{.action = action});
  for (op::Use use : uses) {
    if (use.value == op::kNoValue) continue;
    const bool is_by_id = use.role == kWeightSums || use.role == kWeightGradient;
    if (use.rows == 0 && use.role <= kWeightGradient) {
      use.rows = is_by_id ? slab.columns : rows;
      use.columns = use.role == kScores ? slab.columns : (use.role >= kInputs ? problem.hidden : 1);
    }
    step.uses.push_back(use);
  }
}

void StepList::repeat(op::Action action, Uses uses, Slab range, int part,
                      absl::FunctionRef<void()> body) {
  const size_t loop = plan_.steps.size();
  add(action, uses);
  body();
  op::Step& step = plan_.steps[loop];
  step.first = range.first;
  step.count = range.columns;
  step.part = part;
  step.body = static_cast<int>(plan_.steps.size() - loop - 1);
}

void StepList::repeat_over_rows(op::Action action, int part, absl::FunctionRef<void()> body,
                                Uses uses, int count) {
  const int all = std::exchange(rows, std::min(rows, part));
  repeat(action, uses, {.columns = count}, part, body);
  rows = all;
}

void StepList::repeat_over_slabs(Slab columns, int part, absl::FunctionRef<void()> body) {
  const Slab all = std::exchange(slab, {columns.first, std::min(columns.columns, part)});
  repeat(GRPOJIT_ACTION(for_each_slab), {}, columns, part, body);
  slab = all;
}

op::Plan StepList::finish() && {
  plan_.operation = problem.kind->name;
  plan_.route = schedule.route;
  plan_.tokens = shape.tokens;
  plan_.bytes = {layout.workspace_bytes, layout.saved_bytes,
                 static_cast<size_t>(weight_gradient.offset + weight_gradient.bytes())};
  plan_.choices = choices;
  return std::move(plan_);
}

}  // namespace grpojit::head
