// What lies behind `Runtime`. The project's own tools and tests use it to force configs.
#pragma once

#include <map>
#include <memory>
#include <tuple>

#include "grpojit/runtime.h"
#include "lib/jit/kernel_cache.h"
#include "lib/kernels/kernel_set.h"
#include "lib/ops/planner.h"

namespace grpojit {

// A family that is listed takes that config instead of its best guess.
using ForcedConfigs = std::map<kernels::Family, kernels::Config>;

absl::StatusOr<jit::Device*> open_device(Device device);
const jit::Compiler& compiler_for(const Target& target);

struct Plan::State {
  Problem problem;
  ops::Shape shape;
  ops::Schedule schedule;
  std::shared_ptr<const kernels::KernelSet> kernels;
  jit::Device* device = nullptr;
  PlanOptions options;
  size_t limit = 0;
  size_t workspace_bytes = 0;
  size_t saved_bytes = 0;
};

// Thread-safe.
class Engine {
 public:
  explicit Engine(const RuntimeOptions& options, ForcedConfigs forced = {});

  // `options.device` is not read.
  absl::Status run(ArgsRef args, const PlanOptions& options, const Launch& launch,
                   jit::Device& device);
  absl::StatusOr<Plan> plan(ArgsRef args, const PlanOptions& options, jit::Device& device);

  jit::KernelCache& kernel_cache() { return kernel_cache_; }
  Counters counters() const { return telemetry_.counters(); }

 private:
  using SharedKernels = std::shared_ptr<const kernels::KernelSet>;

  absl::StatusOr<const SharedKernels*> kernels_for(const Problem& problem, Route route,
                                                   jit::Device& device, jit::Stream stream);
  absl::StatusOr<SharedKernels> load_kernels(const Problem& problem, Route route,
                                             jit::Device& device, jit::Stream stream);

  ForcedConfigs forced_;
  Telemetry telemetry_;
  cache::Store store_;
  jit::KernelCache kernel_cache_;
  jit::OnceMap<std::tuple<Problem, Route, const jit::Device*>, SharedKernels> kernel_sets_;
};

}  // namespace grpojit
