#include "tools/case/staged_distillation.h"

namespace grpojit::tools {

StagedDistillation::StagedDistillation(const DistillationCase& source, Stage& stage) {
  const Arrays& inputs = source.inputs;
  const auto input = [&](const std::string& name) {
    return inputs.contains(name) ? stage.input(name, inputs.at(name)) : Tensor{};
  };
  const auto gradient = [&](const std::string& name) {
    if (!inputs.contains(name)) return Tensor{};
    return stage.output("grad_" + name, inputs.at(name).dtype, inputs.at(name).shape);
  };
  const auto per_token = [&](const std::string& name) {
    return stage.output(name, DType::kFloat32, inputs.at("grad_divergence").shape);
  };
  const Tokens tokens{
      .token_ids = input("token_ids"), .mask = input("mask"), .temperature = input("temperature")};
  const Divergences outputs{per_token("divergence"), per_token("entropy"),
                            inputs.contains("token_ids") ? per_token("logprobs") : Tensor{}};
  const Tensor status = stage.output("status", DType::kInt64, {});
  const Tensor grad_divergence = input("grad_divergence");
  const Tensor grad_logprobs = input("grad_logprobs");
  direct = {
      .logits = input("logits"), .teacher_logits = input("teacher_logits"), .outputs = outputs};
  direct_backward = {.logits = direct.logits,
                     .teacher_logits = direct.teacher_logits,
                     .grad_divergence = grad_divergence,
                     .grad_logprobs = grad_logprobs,
                     .grad_logits = gradient("logits")};
  forward = {.head = {input("hidden"), input("weight"), input("bias")},
             .teacher = {input("teacher_hidden"), input("teacher_weight"), input("teacher_bias")},
             .outputs = outputs};
  backward = {.head = forward.head,
              .teacher = forward.teacher,
              .grad_divergence = grad_divergence,
              .grad_logprobs = grad_logprobs,
              .gradients = {gradient("hidden"), gradient("weight"), gradient("bias")}};
  loss = {.head = forward.head,
          .teacher = forward.teacher,
          .token_weights = grad_divergence,
          .outputs = outputs,
          .gradients = backward.gradients};
  const auto complete = [&](auto&... args) {
    ((args.tokens = tokens, args.transform = source.transform,
      args.distillation = source.distillation, args.status = status, args.shard = source.shard),
     ...);
  };
  complete(direct, direct_backward, forward, backward, loss);
}

absl::StatusOr<Arrays> run_divergence(Engine& engine, const DistillationCase& source,
                                      const PlanOptions& options, Stage& stage) {
  StagedDistillation staged(source, stage);
  const auto run = [&](ArgsRef args) {
    return plan_and_run(engine, args, options, stage).status();
  };
  SavedState saved;
  if (source.is_linear()) {
    staged.forward.saved = staged.backward.saved = &saved;
    GRPOJIT_ASSIGN_OR_RETURN(const Plan plan, engine.plan(staged.forward, options, stage.device()));
    saved.buffer = stage.scratch("saved", plan.saved_bytes());
  }
  GRPOJIT_RETURN_IF_ERROR(source.is_linear() ? run(staged.forward) : run(staged.direct));
  GRPOJIT_RETURN_IF_ERROR(source.is_linear() ? run(staged.backward) : run(staged.direct_backward));
  return collect_results(stage);
}

absl::StatusOr<Arrays> run_divergence_loss(Engine& engine, const DistillationCase& source,
                                           const PlanOptions& options, Stage& stage) {
  StagedDistillation staged(source, stage);
  staged.loss.loss = stage.output("loss", DType::kFloat32, {});
  GRPOJIT_RETURN_IF_ERROR(plan_and_run(engine, staged.loss, options, stage).status());
  return collect_results(stage);
}

}  // namespace grpojit::tools
