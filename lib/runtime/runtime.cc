#include "grpojit/runtime.h"

#include "lib/cuda/cuda_device.h"
#include "lib/runtime/engine.h"

namespace grpojit {

struct Runtime::State : Engine {
  using Engine::Engine;
};

Runtime::Runtime(const RuntimeOptions& options) : state_(std::make_unique<State>(options)) {}
Runtime::~Runtime() = default;

Status Runtime::run(ArgsRef args, const PlanOptions& options, const Launch& launch) {
  return at_boundary([&] {
    const absl::StatusOr<jit::Device*> device = open_device(options.device);
    return to_public(device.ok() ? state_->run(args, options, launch, **device) : device.status());
  });
}

Status Runtime::logprobs(const LogprobsArgs& args, const PlanOptions& options,
                         const Launch& launch) {
  return run(args, options, launch);
}

Status Runtime::logprobs_backward(const LogprobsBackwardArgs& args, const PlanOptions& options,
                                  const Launch& launch) {
  return run(args, options, launch);
}

Status Runtime::grpo_loss(const GrpoLossArgs& args, const PlanOptions& options,
                          const Launch& launch) {
  return run(args, options, launch);
}

Status Runtime::linear_logprobs(const LinearLogprobsArgs& args, const PlanOptions& options,
                                const Launch& launch) {
  return run(args, options, launch);
}

Status Runtime::linear_logprobs_backward(const LinearLogprobsBackwardArgs& args,
                                         const PlanOptions& options, const Launch& launch) {
  return run(args, options, launch);
}

Status Runtime::linear_grpo_loss(const LinearGrpoLossArgs& args, const PlanOptions& options,
                                 const Launch& launch) {
  return run(args, options, launch);
}

Status Runtime::group_advantages(const GroupAdvantagesArgs& args, const PlanOptions& options,
                                 const Launch& launch) {
  return run(args, options, launch);
}

Status Runtime::scale_gradient(const ScaleGradientArgs& args, const PlanOptions& options,
                               const Launch& launch) {
  return run(args, options, launch);
}

Status Runtime::sample(const SampleArgs& args, const PlanOptions& options, const Launch& launch) {
  return run(args, options, launch);
}

Status Runtime::linear_sample(const LinearSampleArgs& args, const PlanOptions& options,
                              const Launch& launch) {
  return run(args, options, launch);
}

Status Runtime::index_tree(const IndexTreeArgs& args, const PlanOptions& options,
                           const Launch& launch) {
  return run(args, options, launch);
}

Status Runtime::tree_attention(const TreeAttentionArgs& args, const PlanOptions& options,
                               const Launch& launch) {
  return run(args, options, launch);
}

Status Runtime::tree_attention_backward(const TreeAttentionBackwardArgs& args,
                                        const PlanOptions& options, const Launch& launch) {
  return run(args, options, launch);
}

Status Runtime::divergence(const DivergenceArgs& args, const PlanOptions& options,
                           const Launch& launch) {
  return run(args, options, launch);
}

Status Runtime::divergence_backward(const DivergenceBackwardArgs& args, const PlanOptions& options,
                                    const Launch& launch) {
  return run(args, options, launch);
}

Status Runtime::linear_divergence(const LinearDivergenceArgs& args, const PlanOptions& options,
                                  const Launch& launch) {
  return run(args, options, launch);
}

Status Runtime::linear_divergence_backward(const LinearDivergenceBackwardArgs& args,
                                           const PlanOptions& options, const Launch& launch) {
  return run(args, options, launch);
}

Status Runtime::linear_divergence_loss(const LinearDivergenceLossArgs& args,
                                       const PlanOptions& options, const Launch& launch) {
  return run(args, options, launch);
}

Result<Plan> Runtime::plan(ArgsRef args, const PlanOptions& options) {
  return at_boundary([&]() -> Result<Plan> {
    const absl::StatusOr<jit::Device*> device = open_device(options.device);
    if (!device.ok()) return to_public(device.status());
    return to_public(state_->plan(args, options, **device));
  });
}

Result<Prewarm> Runtime::prewarm(const Manifest& manifest, const PrewarmOptions& options) {
  return at_boundary([&] { return to_public(state_->prewarm(manifest, options)); });
}

Counters Runtime::counters() const { return state_->counters(); }

int cuda_device_count() { return cuda::device_count().value_or(0); }

}  // namespace grpojit
