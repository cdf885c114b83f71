#include "lib/head/prewarm.h"

#include "lib/head/kernels.h"
#include "lib/head/plan/schedule.h"

namespace grpojit::head {
namespace {

// With and without reference log-probs, unless a user's surrogate needs them.
std::vector<ObjectiveForm> forms_of(Objective objective) {
  objective.beta = 0;
  objective.top_entropy_quantile = 1;
  std::vector<ObjectiveForm> forms;
  for (const bool has_ref_logprobs : {false, true}) {
    if (auto form = form_of(objective, has_ref_logprobs); form.ok())
      forms.push_back(*std::move(form));
  }
  return forms;
}

// The problem itself, and its forms with a gradient tolerance, a support, score ids and each set of
// extra statistics.
void add_variants(const Problem& plain, std::vector<Problem>& problems) {
  problems.push_back(plain);
  if (plain.is_sampler()) return;
  problems.push_back(plain);
  problems.back().has_tolerance = plain.is_linear();
  Problem listed = plain;
  listed.scored = !plain.is_loss();
  listed.support = plain.is_loss();
  listed.vocabulary_entropy = listed.vocabulary_entropy_gradient = listed.support;
  problems.push_back(listed);
  if (plain.is_loss() || plain.is_backward()) return;
  for (unsigned set = 1; set < 8; ++set) {
    problems.push_back(plain);
    problems.back().extras = {.log_sum_sq_probs = (set & 1) != 0,
                              .mean_logits = (set & 2) != 0,
                              .is_top1 = (set & 4) != 0};
  }
}

// Fewer gradients only leave families out, so each operation is listed with all or with none.
void add_operation(const PrewarmProblem& model, const OperationKind& kind,
                   std::vector<Problem>& problems) {
  if (model.vocab == 0) return;
  Problem problem{.kind = &kind,
                  .vocab = static_cast<int32_t>(model.vocab),
                  .dtype = model.dtype,
                  .softcap = model.softcap};
  if (problem.is_linear()) {
    if (model.hidden == 0) return;
    problem.hidden = static_cast<int32_t>(model.hidden);
    problem.bias = model.bias;
  }
  const bool may_align =
      (problem.is_linear() ? model.hidden : model.vocab) * size_of(model.dtype) % abi::kPackBytes ==
      0;
  for (const ObjectiveForm& form :
       problem.is_loss() ? forms_of(model.objective) : std::vector<ObjectiveForm>(1)) {
    problem.objective = form;
    for (const bool aligned : {may_align, false}) {
      problem.aligned = aligned;
      for (const bool option : {true, false}) {
        problem.grad_input = problem.is_loss() ? option : problem.is_backward();
        problem.grad_weight = problem.grad_input && problem.is_linear();
        problem.saved =
            problem.is_linear() && !problem.is_loss() && !problem.is_sampler() && option;
        for (const bool sharded : {false, true}) {
          problem.sharded = sharded;
          add_variants(problem, problems);
        }
      }
    }
  }
}

}  // namespace

void add_modules(const OperationKind& kind, std::span<const PrewarmProblem> models,
                 const Target& target, op::AddModule add) {
  std::vector<Problem> problems;
  for (const PrewarmProblem& model : models) add_operation(model, kind, problems);
  // The unaligned problems bring in the portable routes.
  for (const Problem& problem : problems) {
    const op::Problem compiled_in = problem;
    for (const Route route : possible_routes(problem, target)) {
      for (const op::Family family : kind.families(problem, target, route))
        add(family, compiled_in);
    }
  }
  add(family::kSelection, {});  // For an entropy quantile.
}

}  // namespace grpojit::head
