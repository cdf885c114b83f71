#include "tools/case/compare.h"
#include "tools/reference/distillation.h"
#include "tools/selftest/checks.h"

namespace grpojit::tools {

absl::Status check_divergence(DivergenceKind kind, Rig& rig) {
  constexpr DType kType = DType::kBFloat16;
  const bool as_loss = kind == DivergenceKind::kJsd;
  // A row this wide takes a cluster.
  DistillationCase source = reference::random_distillation({.sequences = 2,
                                                            .positions = 5,
                                                            .hidden = 8,
                                                            .teacher_hidden = 16,
                                                            .vocab = 25013,
                                                            .dtype = kType,
                                                            .token_ids = !as_loss},
                                                           1);
  source.distillation = {.kind = kind, .jsd_beta = 0.3};
  GRPOJIT_ASSIGN_OR_RETURN(const Arrays results, (as_loss ? run_divergence_loss : run_divergence)(
                                                     rig.engine, source, {}, rig.stage));
  return check_close(results, reference::divergence(source), kType);
}

absl::Status check_packed_weight_sums(Rig& rig) {
  constexpr DType kType = DType::kBFloat16;
  const DistillationCase source = reference::random_distillation(
      {.positions = 160, .hidden = 64, .teacher_hidden = 64, .vocab = 1001, .dtype = kType}, 1);
  // It holds a few chunks' rows, but not fp32 sums beside them.
  const PlanOptions tight{.workspace_limit = jit::kProductScratchBytes + 480000};
  GRPOJIT_ASSIGN_OR_RETURN(const Arrays results,
                           run_divergence_loss(rig.engine, source, tight, rig.stage));
  return check_close(results, reference::divergence(source), kType);
}

}  // namespace grpojit::tools
