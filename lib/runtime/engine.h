// What lies behind `Runtime`. The project's own tools and tests use it to force configs.
#pragma once

#include "grpojit/runtime.h"
#include "lib/devices/devices.h"
#include "lib/head/saved_bound.h"
#include "lib/ops/operations.h"
#include "lib/prewarm/manifest_recorder.h"
#include "lib/prewarm/prewarmer.h"
#include "lib/runtime/environment.h"
#include "lib/tune/fused_gate.h"
#include "lib/tune/tuner.h"

namespace grpojit {

struct Plan::State {
  Problem problem;
  head::Shape shape;
  head::Schedule schedule;
  SharedKernels kernels;
  std::shared_ptr<CallCounters> calls;
  jit::Device* device = nullptr;
  PlanOptions options;
  size_t limit = 0;
  size_t workspace_bytes = 0;
  size_t saved_bytes = 0;

  absl::Status run(const Arguments& args, const Launch& launch) const;
};

// Compiles nothing, so it needs no engine.
absl::StatusOr<head::SavedBound> bound_saved_state(const Arguments& args,
                                                   const PlanOptions& options,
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
    return run(ops::flatten(args), options, launch, device);
  }
  absl::StatusOr<std::shared_ptr<const Plan::State>> plan(const Arguments& args,
                                                          const PlanOptions& options,
                                                          jit::Device& device);
  absl::StatusOr<Plan> plan(ArgsRef args, const PlanOptions& options, jit::Device& device) {
    GRPOJIT_ASSIGN_OR_RETURN(auto state, plan(ops::flatten(args), options, device));
    return Plan(std::move(state));
  }
  absl::StatusOr<Prewarm> prewarm(const Manifest& manifest, const PrewarmOptions& options);

  jit::KernelCache& kernel_cache() { return kernel_cache_; }
  FusedGate& fused_gate() { return fused_gate_; }
  Counters counters() const { return telemetry_.counters(); }

 private:
  // All that decides how a call runs, apart from its problem.
  struct Circumstances {
    uint64_t engine = 0;
    const jit::Device* device = nullptr;
    head::Shape shape;
    head::Budget budget;
    Route route = Route::kAuto;
    Autotune autotune = Autotune::kOn;
    jit::Partition partition;
    bool allow_tf32 = false;

    bool operator==(const Circumstances&) const = default;
  };

  struct Resolved {
    head::Schedule schedule;
    size_t workspace_bytes = 0;
    size_t saved_bytes = 0;
    const SharedKernels* kernels = nullptr;
    bool is_tuning = false;  // If so, the call takes a turn in a race.
  };

  absl::StatusOr<Resolved> resolve(head::Call& call, const PlanOptions& options,
                                   head::Budget budget, jit::Device& device, jit::Stream stream);
  absl::Status explain_miss(const absl::Status& miss, const Problem& problem,
                            const Target& target) const;

  const uint64_t serial_;  // Unlike its address, never another engine's.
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
