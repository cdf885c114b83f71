// The calls and floors that trials are made of.
#pragma once

#include "tools/bench/trials.h"

namespace grpojit::tools {

absl::StatusOr<std::shared_ptr<jit::Memory>> shared_memory(jit::Device& device, size_t bytes);
absl::Status note_problem(ArgsRef args, const Plan& plan, Prepared& prepared);

template <typename MakeArgs>
Prepare one_call(const MakeArgs& make_args, PlanOptions options = {}) {
  return [=](Workload& workload, Engine& engine, jit::Device& device) -> absl::StatusOr<Prepared> {
    const auto args = make_args(workload);
    GRPOJIT_ASSIGN_OR_RETURN(const Plan plan, engine.plan(args, options, device));
    GRPOJIT_ASSIGN_OR_RETURN(const auto memory, shared_memory(device, plan.workspace_bytes()));
    Prepared prepared{
        [=] { return from_public(plan.run(args, {nullptr, {memory->data(), memory->bytes()}})); },
        plan.workspace_bytes(), plan.explain()};
    GRPOJIT_RETURN_IF_ERROR(note_problem(args, plan, prepared));
    return prepared;
  };
}

// Changes a trial's forward and backward from the plain ones.
using Vary = std::function<void(Workload&, LinearLogprobsArgs&, LinearLogprobsBackwardArgs&)>;

Prepare forward_and_backward(const Vary& vary = nullptr, const PlanOptions& options = {},
                             int micro_batches = 1);
Prepare linear_loss(const Objective& objective = {}, const PlanOptions& options = {});
Prepare linear_forward(int tokens);

template <typename Run>
Prepare floor_of(Run run) {
  return [=](Workload& workload, Engine& /*engine*/,
             jit::Device& /*device*/) -> absl::StatusOr<Prepared> {
    return Prepared{[run, &workload] { return run(workload); }};
  };
}

// The first `count` of the three GEMMs, by the matrix library.
Prepare products(int count, int tokens);

}  // namespace grpojit::tools
