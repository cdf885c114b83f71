// The trials of heads whose weight is fp32.
#pragma once

#include "tools/bench/trials.h"

namespace grpojit::tools {

// Each has the sizes of `dense`.
std::vector<WorkloadShape> fp32_workloads(const WorkloadShape& dense);

// The three GEMMs of a bf16 workload of the same sizes.
absl::StatusOr<Prepared> bf16_floor(Workload& workload, Engine& engine, jit::Device& device);

}  // namespace grpojit::tools
