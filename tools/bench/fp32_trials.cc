#include "tools/bench/fp32_trials.h"

namespace grpojit::tools {

std::vector<WorkloadShape> fp32_workloads(const WorkloadShape& dense) {
  WorkloadShape weight_only = dense;
  weight_only.name = "fp32-weight";
  weight_only.weight_dtype = DType::kFloat32;
  WorkloadShape both = weight_only;
  both.name = "fp32-head";
  both.input_dtype = DType::kFloat32;
  return {both, weight_only};
}

absl::StatusOr<Prepared> bf16_floor(Workload& workload, Engine& engine, jit::Device& device) {
  WorkloadShape shape = workload.shape();
  shape.input_dtype = shape.weight_dtype = DType::kBFloat16;
  GRPOJIT_ASSIGN_OR_RETURN(const std::shared_ptr<Workload> narrow,
                           Workload::create(shape, engine, device));
  return Prepared{[narrow] { return narrow->library_products(3, narrow->shape().tokens()); }};
}

}  // namespace grpojit::tools
