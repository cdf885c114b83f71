#include "tools/case/staged_case.h"

#include <algorithm>
#include <bit>

namespace grpojit::tools {

StagedCase::StagedCase(const Case& source, Stage& stage) : case_(source), stage_(stage) {
  for (const auto& [name, array] : source.inputs) inputs_[name] = stage.input(name, array);
}

Tensor StagedCase::input(const std::string& name) const {
  const auto found = inputs_.find(name);
  return found == inputs_.end() ? Tensor{} : found->second;
}

int64_t StagedCase::longest_sequence() const {
  const auto offsets = case_.inputs.find("cu_seqlens");
  int64_t longest = 0;
  for (int64_t i = 1; offsets != case_.inputs.end() && i < offsets->second.size(); ++i) {
    const double length = offsets->second.get(i) - offsets->second.get(i - 1);
    if (length > 0 && length <= kMaxTokens)
      longest = std::max(longest, static_cast<int64_t>(length));
  }
  return longest;
}

Tensor StagedCase::output(const TensorInfo& info) {
  if (!case_.has_output(info)) return {};
  const TensorInfo* like = input_shaped_like(info);
  const auto own_dtype = static_cast<DType>(std::countr_zero(info.dtypes));
  if (info.id == tensor::kGradientWork) return stage_.output(info.name, own_dtype, {2});
  if (like == nullptr) return stage_.output(info.name, own_dtype, {});
  const Array& source = case_.inputs.at(like->name);
  // A gradient has its input's dtype.
  return stage_.output(info.name, info.dtypes > kAnyDType ? source.dtype : own_dtype, source.shape);
}

absl::StatusOr<std::string> plan_and_run(Engine& engine, ArgsRef args, const PlanOptions& options,
                                         Stage& stage) {
  GRPOJIT_RETURN_IF_ERROR(stage.status());
  GRPOJIT_ASSIGN_OR_RETURN(const Plan plan, engine.plan(args, options, stage.device()));
  const Buffer workspace = stage.scratch("workspace", plan.workspace_bytes());
  GRPOJIT_RETURN_IF_ERROR(stage.status());
  GRPOJIT_RETURN_IF_ERROR(from_public(plan.run(args, {.workspace = workspace})));
  return plan.explain();
}

absl::StatusOr<FamilyConfigs> configs_of_call(ArgsRef args, Route route,
                                              const jit::Device& device) {
  // A frozen head's backward may be direct, which cannot be asked of a call with a head.
  if (route == Route::kDirect) route = Route::kAuto;
  GRPOJIT_ASSIGN_OR_RETURN(const op::Plan plan,
                           registry::plan_call(args, device.info(), {.route = route}));
  FamilyConfigs configs;
  for (const op::Family family : plan.families)
    configs[family] = family->configs(plan.problem, device.info().target);
  return configs;
}

absl::StatusOr<Arrays> collect_results(const Stage& stage) {
  GRPOJIT_ASSIGN_OR_RETURN(Arrays results, stage.download());
  const auto word = static_cast<int64_t>(results.at("status").get(0));
  GRPOJIT_RETURN_IF_ERROR(from_public(decode_status_word(word)));
  results.erase("status");
  return results;
}

absl::StatusOr<CaseRun> run_case(Engine& engine, const Case& source, const PlanOptions& options,
                                 Stage& stage) {
  StagedCase staged(source, stage);
  CaseRun run;
  GRPOJIT_ASSIGN_OR_RETURN(
      run.plan, source.is_linear() ? plan_and_run(engine, staged.linear_grpo_loss(), options, stage)
                                   : plan_and_run(engine, staged.grpo_loss(), options, stage));
  GRPOJIT_ASSIGN_OR_RETURN(run.results, collect_results(stage));
  return run;
}

absl::StatusOr<CaseRun> run_case_logprobs(Engine& engine, const Case& source,
                                          const PlanOptions& options, Stage& stage,
                                          bool frozen_head) {
  StagedCase staged(source, stage);
  CaseRun done;
  const auto run = [&](ArgsRef args) {
    GRPOJIT_ASSIGN_OR_RETURN(done.plan, plan_and_run(engine, args, options, stage));
    return absl::OkStatus();
  };
  const auto finish = [&]() -> absl::StatusOr<CaseRun> {
    GRPOJIT_ASSIGN_OR_RETURN(done.results, collect_results(stage));
    return done;
  };
  const bool backward = source.has_upstream();
  if (!source.is_linear()) {
    GRPOJIT_RETURN_IF_ERROR(run(staged.logprobs()));
    if (backward) GRPOJIT_RETURN_IF_ERROR(run(staged.logprobs_backward()));
    return finish();
  }
  SavedState saved;
  LinearLogprobsArgs forward = staged.linear_logprobs();
  forward.head.frozen = frozen_head;
  if (backward) {
    forward.saved = &saved;
    GRPOJIT_ASSIGN_OR_RETURN(const Plan plan, engine.plan(forward, options, stage.device()));
    saved.buffer = stage.scratch("saved", plan.saved_bytes());
  }
  GRPOJIT_RETURN_IF_ERROR(run(forward));
  if (backward) {
    LinearLogprobsBackwardArgs args = staged.linear_logprobs_backward();
    args.saved = &saved;
    if (frozen_head) args.gradients.grad_weight = args.gradients.grad_bias = {};
    GRPOJIT_RETURN_IF_ERROR(run(args));
  }
  return finish();
}

}  // namespace grpojit::tools
