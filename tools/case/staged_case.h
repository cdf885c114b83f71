// A case on a device, as the arguments of each operation.
#pragma once

#include "lib/runtime/engine.h"
#include "tools/case/case_file.h"
#include "tools/case/stage.h"

namespace grpojit::tools {

// Each function places fresh outputs, named as in a result file.
class StagedCase {
 public:
  StagedCase(const Case& source, Stage& stage);

  GrpoLossArgs grpo_loss() { return stage<GrpoLossArgs>(); }
  LinearGrpoLossArgs linear_grpo_loss() { return stage<LinearGrpoLossArgs>(); }
  LogprobsArgs logprobs() { return stage<LogprobsArgs>(); }
  LinearLogprobsArgs linear_logprobs() { return stage<LinearLogprobsArgs>(); }
  // These take their upstream gradients from the case's inputs.
  LogprobsBackwardArgs logprobs_backward() { return stage<LogprobsBackwardArgs>(); }
  LinearLogprobsBackwardArgs linear_logprobs_backward() {
    return stage<LinearLogprobsBackwardArgs>();
  }

  Tensor input(const std::string& name) const;

 private:
  template <typename Args>
  Args stage() {
    Args args{.transform = case_.transform};
    if constexpr (requires { args.objective; }) args.objective = case_.objective;
    if constexpr (requires { args.head; }) args.head.gradient_tolerance = case_.gradient_tolerance;
    for_each_tensor(args, [&]<typename Field>(tensor::Id id, Field& field) {
      if constexpr (std::is_same_v<Field, ConstTensor>) field = input(kTensors[id].name);
      if constexpr (std::is_same_v<Field, Tensor>) field = output(kTensors[id]);
    });
    args.tokens.max_seqlen = longest_sequence();
    return args;
  }

  Tensor output(const TensorInfo& info);
  int64_t longest_sequence() const;

  const Case& case_;
  Stage& stage_;
  std::map<std::string, Tensor> inputs_;
};

// Plans and runs one call, with a workspace full of NaN. Returns the plan's explanation.
absl::StatusOr<std::string> plan_and_run(Engine& engine, ArgsRef args, const PlanOptions& options,
                                         Stage& stage);

using FamilyConfigs = std::map<op::Family, std::vector<op::Config>>;

// Of the families that a call launches on this route.
absl::StatusOr<FamilyConfigs> configs_of_call(ArgsRef args, Route route, const jit::Device& device);

// The stage's outputs without the status word, or the fault that it reports.
absl::StatusOr<Arrays> collect_results(const Stage& stage);

struct CaseRun {
  Arrays results;
  std::string plan;
};

// The loss and every gradient.
absl::StatusOr<CaseRun> run_case(Engine& engine, const Case& source, const PlanOptions& options,
                                 Stage& stage);

// The log-probs and the other statistics; then their backward, if the case has upstream gradients.
// A frozen head's own gradients are left unwritten.
absl::StatusOr<CaseRun> run_case_logprobs(Engine& engine, const Case& source,
                                          const PlanOptions& options, Stage& stage,
                                          bool frozen_head = false);

}  // namespace grpojit::tools
