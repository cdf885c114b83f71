// The calls and floors that trials are made of.
#pragma once

#include "tools/bench/trials.h"

namespace grpojit::tools {

// The `index`th run of `size` sequences, if `axis` is 0, or of `size` positions, if it is 1.
template <typename Args>
Args part_of(Args args, int axis, int64_t size, int index = 0) {
  for_each_tensor(args, [&](tensor::Id id, auto& tensor) {
    if constexpr (requires { tensor.shape; }) {
      if (tensor.rank <= axis || id == tensor::kWeight || id == tensor::kGradWeight ||
          id == tensor::kGradientWork)
        return;
      tensor.shape[axis] = size;
      tensor.data = static_cast<char*>(const_cast<void*>(static_cast<const void*>(tensor.data))) +
                    index * size * tensor.strides[axis] * size_of(tensor.dtype);
    }
  });
  return args;
}

// Plans the call, and adds its configs to `prepared`.
absl::StatusOr<Plan> plan_into(Prepared& prepared, ArgsRef args, const PlanOptions& options,
                               Engine& engine, jit::Device& device);

template <typename MakeArgs>
Prepare one_call(const MakeArgs& make_args, PlanOptions options = {}) {
  return [=](Workload& workload, Engine& engine, jit::Device& device) -> absl::StatusOr<Prepared> {
    const auto args = std::invoke(make_args, workload);
    Prepared prepared;
    GRPOJIT_ASSIGN_OR_RETURN(const Plan plan, plan_into(prepared, args, options, engine, device));
    const auto stage = std::make_shared<Stage>(device);
    const Buffer workspace = stage->scratch("workspace", plan.workspace_bytes());
    GRPOJIT_RETURN_IF_ERROR(stage->status());
    prepared.memory_bytes = workspace.bytes;
    prepared.run = [=, keep = stage] { return from_public(plan.run(args, {nullptr, workspace})); };
    return prepared;
  };
}

// These change a trial's calls from the plain ones.
using VaryLoss = std::function<void(Workload&, LinearGrpoLossArgs&)>;
using VaryBoth = std::function<void(Workload&, LinearLogprobsArgs&, LinearLogprobsBackwardArgs&)>;

Prepare linear_loss(const VaryLoss& vary = nullptr, const PlanOptions& options = {});
Prepare forward_and_backward(const VaryBoth& vary = nullptr, const PlanOptions& options = {},
                             int micro_batches = 1);
void freeze(Workload& workload, LinearLogprobsArgs& forward, LinearLogprobsBackwardArgs& backward);

Floor floor_of(const std::string& name, const std::function<absl::Status(Workload&)>& run);
// The first `count` of the three GEMMs, by the matrix library.
Floor products(int count);

}  // namespace grpojit::tools
