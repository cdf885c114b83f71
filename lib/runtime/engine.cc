#include "lib/runtime/engine.h"

#include <algorithm>

#include "lib/cuda/cuda_device.h"
#include "lib/cuda/nvrtc_compiler.h"
#include "lib/host/host_compiler.h"
#include "lib/host/host_device.h"
#include "lib/jit/parallel.h"
#include "lib/ops/execute.h"
#include "lib/ops/saved_state.h"
#include "lib/runtime/environment.h"

namespace grpojit {
namespace {

ops::Budget budget_for(const ops::Call& call, const PlanOptions& options, const Launch& launch,
                       const jit::DeviceInfo& device) {
  const bool has_workspace = launch.workspace.data != nullptr;
  ops::Budget budget{
      options.workspace_limit.value_or(has_workspace ? SIZE_MAX : device.default_workspace_limit)};
  if (has_workspace) budget.workspace = launch.workspace.bytes;
  if (call.saved != nullptr) budget.saved = call.saved->buffer.bytes;
  return budget;
}

}  // namespace

absl::StatusOr<jit::Device*> open_device(Device device) {
  if (device.kind == DeviceKind::kCuda) return cuda::open_device(device.index);
  if (device.kind == DeviceKind::kCpu) return &host::host_device();
  return invalid("the device's kind is none of its values");
}

const jit::Compiler& compiler_for(const Target& target) {
  return target.is_gpu ? cuda::nvrtc_compiler() : host::host_compiler();
}

Engine::Engine(const RuntimeOptions& options, ForcedConfigs forced)
    : forced_(std::move(forced)),
      telemetry_(log_callback_for(options)),
      store_(store_options_for(
          options,
          [this](const std::string& message) { telemetry_.log(LogLevel::kWarning, message); })),
      kernel_cache_(store_, telemetry_) {}

absl::StatusOr<Engine::SharedKernels> Engine::load_kernels(const Problem& problem, Route route,
                                                           jit::Device& device,
                                                           jit::Stream stream) {
  const Target& target = device.info().target;
  const std::vector<kernels::Family> families = kernels::families_for(problem, route);
  auto set = std::make_shared<kernels::KernelSet>();
  std::vector<absl::Status> results(families.size());
  jit::run_jobs(families.size(), jit::available_processors(), [&](size_t i) {
    const kernels::Family family = families[i];
    const auto forced = forced_.find(family);
    const kernels::Config config = forced != forced_.end()
                                       ? forced->second
                                       : kernels::configs_of(family, problem, target).front();
    results[i] = kernels::check_config(family, problem, target, config);
    if (!results[i].ok()) return;
    const kernels::Specialisation built = kernels::specialise(family, problem, target, config);
    results[i] = device.enter(stream, [&]() -> absl::Status {
      GRPOJIT_ASSIGN_OR_RETURN(const auto* handles, kernel_cache_.load(built.source, device));
      (*set)[family] = {*handles, config, built.threads, built.source.shared_bytes};
      return absl::OkStatus();
    });
  });
  for (const absl::Status& result : results) GRPOJIT_RETURN_IF_ERROR(result);
  if (problem.is_linear() && !kernels::uses_wgmma(route))
    GRPOJIT_RETURN_IF_ERROR(device.prepare_products());
  telemetry_.log(LogLevel::kInfo,
                 concat("loaded the ", name_of(route), " route for ", problem.text()));
  return set;
}

absl::StatusOr<const Engine::SharedKernels*> Engine::kernels_for(const Problem& problem,
                                                                 Route route, jit::Device& device,
                                                                 jit::Stream stream) {
  return kernel_sets_.get({problem, route, &device},
                          [&] { return load_kernels(problem, route, device, stream); });
}

absl::Status Engine::run(ArgsRef args, const PlanOptions& options, const Launch& launch,
                         jit::Device& device) {
  ops::Call call;
  GRPOJIT_RETURN_IF_ERROR(ops::describe_call(args, ops::Purpose::kRun, call));
  call.allow_tf32 = options.allow_tf32;
  const jit::DeviceInfo& info = device.info();
  GRPOJIT_ASSIGN_OR_RETURN(
      const ops::Schedule schedule,
      ops::choose_schedule(call.problem, info, call.shape, budget_for(call, options, launch, info),
                           ops::saved_route(call).value_or(options.route)));
  return device.enter(launch.stream, [&]() -> absl::Status {
    GRPOJIT_ASSIGN_OR_RETURN(const SharedKernels* kernels,
                             kernels_for(call.problem, schedule.route, device, launch.stream));
    const size_t bytes =
        launch.workspace.data != nullptr
            ? 0
            : ops::lay_out(call.problem, info.target, call.shape, schedule).workspace_bytes;
    if (bytes == 0) return ops::execute(call, schedule, **kernels, device, launch);
    GRPOJIT_ASSIGN_OR_RETURN(void* workspace, device.allocate(bytes, launch.stream));
    absl::Status status =
        ops::execute(call, schedule, **kernels, device, {launch.stream, {workspace, bytes}});
    status.Update(device.release(workspace, launch.stream));
    return status;
  });
}

absl::StatusOr<Plan> Engine::plan(ArgsRef args, const PlanOptions& options, jit::Device& device) {
  ops::Call call;
  GRPOJIT_RETURN_IF_ERROR(ops::describe_call(args, ops::Purpose::kPlan, call));
  const jit::DeviceInfo& info = device.info();
  auto state = std::make_shared<Plan::State>();
  state->problem = call.problem;
  state->shape = call.shape;
  state->device = &device;
  state->options = options;
  state->options.route = ops::saved_route(call).value_or(options.route);
  state->limit = options.workspace_limit.value_or(info.default_workspace_limit);
  GRPOJIT_ASSIGN_OR_RETURN(
      state->schedule,
      ops::choose_schedule(call.problem, info, call.shape, {state->limit}, state->options.route));
  const ops::Buffers sizes = ops::lay_out(call.problem, info.target, call.shape, state->schedule);
  state->workspace_bytes = sizes.workspace_bytes;
  state->saved_bytes = sizes.saved_bytes;
  GRPOJIT_RETURN_IF_ERROR(device.enter(nullptr, [&]() -> absl::Status {
    GRPOJIT_ASSIGN_OR_RETURN(const SharedKernels* kernels,
                             kernels_for(call.problem, state->schedule.route, device, nullptr));
    state->kernels = *kernels;
    return absl::OkStatus();
  }));
  return Plan(std::move(state));
}

}  // namespace grpojit
