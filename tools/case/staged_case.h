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

  GrpoLossArgs grpo_loss();
  LinearGrpoLossArgs linear_grpo_loss();
  LogprobsArgs logprobs();
  LinearLogprobsArgs linear_logprobs();
  // These take grad_logprobs and grad_entropy from the case's inputs.
  LogprobsBackwardArgs logprobs_backward();
  LinearLogprobsBackwardArgs linear_logprobs_backward();

  Tensor input(const std::string& name) const;

 private:
  Tokens tokens() const;
  Rollout rollout() const;
  Head head() const;
  Upstream upstream() const;
  Tensor status();
  Tensor per_token(const std::string& name);
  Tensor gradient_of(const std::string& name);
  HeadGradients head_gradients();
  LossOutputs loss_outputs();

  const Case& case_;
  Stage& stage_;
  std::map<std::string, Tensor> inputs_;
};

// Plans and runs one call, with a workspace full of NaN. Returns the plan's explanation.
absl::StatusOr<std::string> plan_and_run(Engine& engine, ArgsRef args, const PlanOptions& options,
                                         Stage& stage);

// The stage's outputs without the status word, or the fault that it reports.
absl::StatusOr<Arrays> collect_results(const Stage& stage);

struct CaseRun {
  Arrays results;
  std::string plan;
};

// The loss and every gradient.
absl::StatusOr<CaseRun> run_case(Engine& engine, const Case& source, const PlanOptions& options,
                                 Stage& stage);

// The log-probs and the entropy; then their backward, if the case has upstream gradients.
absl::StatusOr<Arrays> run_case_logprobs(Engine& engine, const Case& source,
                                         const PlanOptions& options, Stage& stage);

}  // namespace grpojit::tools
