// The problems that a model stands for.
#pragma once

#include "lib/head/problem.h"
#include "lib/op/descriptor.h"

namespace grpojit::head {

void add_modules(const OperationKind& kind, std::span<const PrewarmProblem> models,
                 const Target& target, op::AddModule add);

template <const OperationKind& kKind>
void prewarm(std::span<const PrewarmProblem> models, const Target& target, op::AddModule add) {
  add_modules(kKind, models, target, add);
}

}  // namespace grpojit::head
