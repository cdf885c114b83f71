#include "tools/case/staged_case.h"

#include <algorithm>

namespace grpojit::tools {

StagedCase::StagedCase(const Case& source, Stage& stage) : case_(source), stage_(stage) {
  for (const auto& [name, array] : source.inputs) inputs_[name] = stage.input(name, array);
}

Tensor StagedCase::input(const std::string& name) const {
  const auto found = inputs_.find(name);
  return found == inputs_.end() ? Tensor{} : found->second;
}

Tokens StagedCase::tokens() const {
  Tokens tokens{input("token_ids"), input("mask"), input("cu_seqlens")};
  if (!tokens.cu_seqlens.present()) return tokens;
  const Array& offsets = case_.inputs.at("cu_seqlens");
  for (int64_t i = 1; i < offsets.size(); ++i) {
    const double length = offsets.get(i) - offsets.get(i - 1);
    if (length > 0 && length <= ops::kMaxTokens)
      tokens.max_seqlen = std::max(tokens.max_seqlen, static_cast<int64_t>(length));
  }
  return tokens;
}

Rollout StagedCase::rollout() const {
  return {input("advantages"),         input("old_logprobs"),      input("ref_logprobs"),
          input("importance_weights"), input("sampling_logprobs"), input("token_weights")};
}

Head StagedCase::head() const { return {input("hidden"), input("weight"), input("bias")}; }
Upstream StagedCase::upstream() const { return {input("grad_logprobs"), input("grad_entropy")}; }
Tensor StagedCase::status() { return stage_.output("status", DType::kInt64, {}); }

Tensor StagedCase::per_token(const std::string& name) {
  // Rows with no columns have no bytes, so their count says nothing of the memory to take.
  std::vector<int64_t> shape = case_.rows().shape;
  if (shape.empty() || shape.back() == 0) return {};
  shape.pop_back();
  return stage_.output(name, DType::kFloat32, shape);
}

Tensor StagedCase::gradient_of(const std::string& name) {
  const auto found = case_.inputs.find(name);
  if (found == case_.inputs.end()) return {};
  return stage_.output("grad_" + name, found->second.dtype, found->second.shape);
}

HeadGradients StagedCase::head_gradients() {
  return {gradient_of("hidden"), gradient_of("weight"), gradient_of("bias")};
}

LossOutputs StagedCase::loss_outputs() {
  const auto number = [&](const char* name) { return stage_.output(name, DType::kFloat32, {}); };
  return {number("loss"),           per_token("logprobs"),
          per_token("entropy"),     case_.objective.beta != 0 ? number("kl") : Tensor{},
          number("mean_entropy"),   number("clip_ratio"),
          number("clip_ratio_low"), number("clip_ratio_high")};
}

GrpoLossArgs StagedCase::grpo_loss() {
  return {input("logits"),       tokens(),        rollout(),
          case_.transform,       case_.objective, loss_outputs(),
          gradient_of("logits"), status()};
}

LinearGrpoLossArgs StagedCase::linear_grpo_loss() {
  return {head(),          tokens(),       rollout(),        case_.transform,
          case_.objective, loss_outputs(), head_gradients(), status()};
}

LogprobsArgs StagedCase::logprobs() {
  return {input("logits"),      tokens(), case_.transform, per_token("logprobs"),
          per_token("entropy"), status()};
}

LinearLogprobsArgs StagedCase::linear_logprobs() {
  return {head(),  tokens(), case_.transform, per_token("logprobs"), per_token("entropy"),
          nullptr, status()};
}

LogprobsBackwardArgs StagedCase::logprobs_backward() {
  return {input("logits"), tokens(), case_.transform, upstream(), gradient_of("logits"), status()};
}

LinearLogprobsBackwardArgs StagedCase::linear_logprobs_backward() {
  return {head(), tokens(), case_.transform, upstream(), head_gradients(), nullptr, status()};
}

absl::StatusOr<std::string> plan_and_run(Engine& engine, ArgsRef args, const PlanOptions& options,
                                         Stage& stage) {
  GRPOJIT_RETURN_IF_ERROR(stage.status());
  GRPOJIT_ASSIGN_OR_RETURN(const Plan plan, engine.plan(args, options, stage.device()));
  const Buffer workspace = stage.scratch("workspace", plan.workspace_bytes());
  GRPOJIT_RETURN_IF_ERROR(stage.status());
  GRPOJIT_RETURN_IF_ERROR(from_public(plan.run(args, {nullptr, workspace})));
  return plan.explain();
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

absl::StatusOr<Arrays> run_case_logprobs(Engine& engine, const Case& source,
                                         const PlanOptions& options, Stage& stage) {
  StagedCase staged(source, stage);
  const auto run = [&](ArgsRef args) {
    return plan_and_run(engine, args, options, stage).status();
  };
  const bool backward =
      source.inputs.contains("grad_logprobs") || source.inputs.contains("grad_entropy");
  if (!source.is_linear()) {
    GRPOJIT_RETURN_IF_ERROR(run(staged.logprobs()));
    if (backward) GRPOJIT_RETURN_IF_ERROR(run(staged.logprobs_backward()));
    return collect_results(stage);
  }
  SavedState saved;
  LinearLogprobsArgs forward = staged.linear_logprobs();
  if (backward) {
    forward.saved = &saved;
    GRPOJIT_ASSIGN_OR_RETURN(const Plan plan, engine.plan(forward, options, stage.device()));
    saved.buffer = stage.scratch("saved", plan.saved_bytes());
  }
  GRPOJIT_RETURN_IF_ERROR(run(forward));
  if (backward) {
    LinearLogprobsBackwardArgs args = staged.linear_logprobs_backward();
    args.saved = &saved;
    GRPOJIT_RETURN_IF_ERROR(run(args));
  }
  return collect_results(stage);
}

}  // namespace grpojit::tools
