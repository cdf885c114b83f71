// What lies behind `Runtime`. The project's own tools and tests use it to force configs.
#pragma once

#include "grpojit/runtime.h"
#include "lib/devices/devices.h"
#include "lib/prewarm/manifest_recorder.h"
#include "lib/prewarm/prewarmer.h"
#include "lib/registry/operations.h"
#include "lib/runtime/environment.h"
#include "lib/runtime/recent_plans.h"
#include "lib/tune/fused_gate.h"

namespace grpojit {

struct Plan::State {
  Operation operation;
  std::shared_ptr<const op::Plan> plan;
  SharedKernels kernels;
  std::shared_ptr<CallCounters> calls;
  jit::Device* device = nullptr;
  size_t limit = 0;
  uint64_t serial = next_serial();

  absl::Status run(const Arguments& args, const Launch& launch) const;
};

// Compiles nothing, so it needs no engine.
absl::StatusOr<op::SavedBound> bound_saved_state(const Arguments& args, const PlanOptions& options,
                                                 const jit::DeviceInfo& device);

// Thread-safe.
class Engine {
 public:
  explicit Engine(const RuntimeOptions& options, const TunerHooks& hooks = {});

  // `options.device` is not read.
  absl::Status run(const Arguments& args, const PlanOptions& options, const Launch& launch,
                   jit::Device& device);
  absl::Status run(ArgsRef args, const PlanOptions& options, const Launch& launch,
                   jit::Device& device) {
    return run(registry::flatten(args), options, launch, device);
  }
  absl::StatusOr<std::shared_ptr<const Plan::State>> plan(const Arguments& args,
                                                          const PlanOptions& options,
                                                          jit::Device& device);
  absl::StatusOr<Plan> plan(ArgsRef args, const PlanOptions& options, jit::Device& device) {
    GRPOJIT_ASSIGN_OR_RETURN(auto state, plan(registry::flatten(args), options, device));
    return Plan(std::move(state));
  }
  absl::StatusOr<Prewarm> prewarm(const Manifest& manifest, const PrewarmOptions& options);

  jit::KernelCache& kernel_cache() { return kernel_cache_; }
  FusedGate& fused_gate() { return fused_gate_; }
  Counters counters() const { return telemetry_.counters(); }

 private:
  absl::StatusOr<ReadyPlan> prepare(const op::Call& call, const op::Constraints& constraints,
                                    std::optional<Autotune> autotune, jit::Device& device,
                                    jit::Stream stream);
  absl::Status explain_miss(const absl::Status& miss, const op::Call& call,
                            const Target& target) const;

  const uint64_t serial_ = next_serial();
  const RuntimeSettings settings_;
  Telemetry telemetry_;
  cache::Store store_;
  jit::KernelCache kernel_cache_;
  Tuner tuner_;
  FusedGate fused_gate_;
  ManifestRecorder recorder_;
  Prewarmer prewarmer_;
};

}  // namespace grpojit
