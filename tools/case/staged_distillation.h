// A student's and a teacher's tensors on a device, as the arguments of the divergences.
#pragma once

#include "tools/case/staged_case.h"

namespace grpojit::tools {

struct DistillationCase {
  // Named like the arguments' fields. A loss takes `grad_divergence` for its `token_weights`.
  Arrays inputs;
  LogitTransform transform;
  Distillation distillation;
  VocabShard shard;

  bool is_linear() const { return inputs.contains("hidden"); }
};

// Only the arguments for the case's kind of rows are complete.
struct StagedDistillation {
  StagedDistillation(const DistillationCase& source, Stage& stage);

  DivergenceArgs direct;
  DivergenceBackwardArgs direct_backward;
  LinearDivergenceArgs forward;
  LinearDivergenceBackwardArgs backward;
  LinearDivergenceLossArgs loss;
};

// A forward and its backward: each token's results, and every gradient.
absl::StatusOr<Arrays> run_divergence(Engine& engine, const DistillationCase& source,
                                      const PlanOptions& options, Stage& stage);
// The same results from one call of the loss, which has no gradient of the log-probs.
absl::StatusOr<Arrays> run_divergence_loss(Engine& engine, const DistillationCase& source,
                                           const PlanOptions& options, Stage& stage);

}  // namespace grpojit::tools
