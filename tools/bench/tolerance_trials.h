// The workloads and trials of `gradient_tolerance`.
#pragma once

#include "tools/bench/trials.h"

namespace grpojit::tools {

// It points to `rollout`.
absl::StatusOr<WorkloadShape> real_workload(const Case& rollout);
// A policy on which nothing can be saved.
WorkloadShape flat_workload();

std::vector<Trial> tolerance_trials(const WorkloadShape& shape);

}  // namespace grpojit::tools
