#include "lib/prewarm/prewarm_modules.h"

#include <set>

#include "grpojit/runtime.h"
#include "lib/base/elements.h"
#include "lib/devices/devices.h"
#include "lib/ops/operations.h"
#include "lib/prewarm/manifest.h"

namespace grpojit {
namespace {

absl::StatusOr<std::vector<Target>> targets_of(const Manifest& manifest) {
  std::vector<Target> targets;
  for (const std::string& arch : manifest.archs) {
    GRPOJIT_ASSIGN_OR_RETURN(targets.emplace_back(), parse_target(arch));
  }
  for (int i = 0; manifest.archs.empty() && i < cuda_device_count(); ++i) {
    if (const auto device = open_device(Device::cuda(i)); device.ok())
      targets.push_back((*device)->info().target);
  }
  if (targets.empty()) targets.push_back(host_target());
  return targets;
}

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
void add_operation(const PrewarmProblem& model, const OperationKind& op,
                   std::vector<Problem>& problems) {
  Problem problem{.op = &op,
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

class ModuleList {
 public:
  void add(kernels::Family family, const Problem& problem, const Target& target) {
    const std::vector<kernels::Config> configs = configs_of(family, problem, target);
    for (const kernels::Config& config : configs) {
      jit::ModuleSource source = specialise(family, problem, target, config).source;
      if (!seen_.emplace(target.name, source.text).second) continue;
      (config == configs.front() ? guesses_ : others_).push_back({target, std::move(source)});
    }
  }

  std::vector<TargetModule> finish() && {
    guesses_.insert(guesses_.end(), others_.begin(), others_.end());
    return std::move(guesses_);
  }

 private:
  std::set<std::pair<std::string, std::string>> seen_;
  std::vector<TargetModule> guesses_;
  std::vector<TargetModule> others_;
};

}  // namespace

absl::StatusOr<std::vector<TargetModule>> modules_of(const Manifest& manifest) {
  std::vector<Problem> problems;
  for (const ops::Descriptor* operation : ops::kOperations) {
    if (const Problem alone{.op = &operation->kind}; !alone.has_tokens()) problems.push_back(alone);
  }
  for (const PrewarmProblem& model : manifest.problems) {
    GRPOJIT_RETURN_IF_ERROR(check_problem(model));
    // The operations on hidden states come first, as a trainer's first call is one of those.
    for (const auto rows : {OperationKind::Rows::kHidden, OperationKind::Rows::kLogits}) {
      for (const ops::Descriptor* operation : ops::kOperations) {
        if (operation->kind.rows == rows) add_operation(model, operation->kind, problems);
      }
    }
  }
  GRPOJIT_ASSIGN_OR_RETURN(const std::vector<Target> targets, targets_of(manifest));
  ModuleList modules;
  for (const Target& target : targets) {
    // The unaligned problems bring in the portable routes.
    for (const Problem& problem : problems) {
      for (const Route route : head::possible_routes(problem, target)) {
        for (const kernels::Family family : ops::families_for(problem, target, route))
          modules.add(family, problem, target);
      }
    }
    modules.add(kernels::Family::kSelection, {}, target);  // For an entropy quantile.
    if (target.is_gpu) modules.add(kernels::Family::kScratch, {}, target);
  }
  return std::move(modules).finish();
}

}  // namespace grpojit
