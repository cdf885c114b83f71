#include "lib/runtime/engine.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_replace.h>

#include "lib/head/product_scratch.h"
#include "lib/head/saved_state.h"
#include "lib/head/staircase_room.h"
#include "lib/ops/operations.h"
#include "lib/prewarm/manifest.h"
#include "lib/tune/head_request.h"

namespace grpojit {
namespace {

uint64_t next_serial() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

cache::StoreOptions warning_through(Telemetry& telemetry, cache::StoreOptions options) {
  options.warn = [&telemetry](const std::string& message) {
    telemetry.log(LogLevel::kWarning, message);
  };
  return options;
}

head::Budget budget_for(const head::Call& call, const PlanOptions& options, const Launch& launch,
                        const jit::DeviceInfo& device) {
  const bool has_workspace = launch.workspace.data != nullptr;
  head::Budget budget{.limit = options.workspace_limit.value_or(
                          has_workspace ? SIZE_MAX : device.default_workspace_limit)};
  if (has_workspace) budget.workspace = launch.workspace.bytes;
  if (call.saved != nullptr) budget.saved = call.saved->buffer.bytes;
  return budget;
}

}  // namespace

Engine::Engine(const RuntimeOptions& options, const TunerHooks& hooks)
    : serial_(next_serial()),
      settings_(settings_for(options)),
      telemetry_(settings_.log),
      store_(warning_through(telemetry_, settings_.store)),
      kernel_cache_(store_, telemetry_, !settings_.no_compile),
      tuner_(kernel_cache_, store_, telemetry_, settings_.autotune_seconds, hooks),
      fused_gate_(tuner_, store_, telemetry_, hooks.trust_fused),
      recorder_(settings_.record_manifest, telemetry_),
      prewarmer_(kernel_cache_) {
  if (!settings_.lacks_cache_dir) return;
  telemetry_.log(LogLevel::kWarning,
                 "none of GRPOJIT_CACHE_DIR, XDG_CACHE_HOME and HOME is set; what is compiled is "
                 "kept in memory only");
}

absl::Status Engine::explain_miss(const absl::Status& miss, const Problem& problem,
                                  const Target& target) const {
  std::string arguments = prewarm_arguments(problem);
  std::string first;
  if (arguments.empty()) {
    arguments = "manifest.json";
    first = "Record the surrogate with GRPOJIT_RECORD_MANIFEST=manifest.json. ";
  }
  arguments += concat(" --arch ", target.name);
  if (const std::string& directory = settings_.store.directory; !directory.empty())
    arguments += concat(" --cache-dir '", absl::StrReplaceAll(directory, {{"'", "'\\''"}}), "'");
  return absl::UnavailableError(concat(miss.message(),
                                       ", and GRPOJIT_NO_COMPILE forbids compiling it. ", first,
                                       "To add it, run: grpojit prewarm ", arguments));
}

absl::StatusOr<Engine::Resolved> Engine::resolve(head::Call& call, const PlanOptions& options,
                                                 head::Budget budget, jit::Device& device,
                                                 jit::Stream stream) {
  head::settle_saved_state(call, device.info(), budget, options.route);
  const Circumstances circumstances{serial_,
                                    &device,
                                    call.shape,
                                    budget,
                                    head::saved_route(call).value_or(options.route),
                                    options.autotune.value_or(settings_.autotune),
                                    device.partition(stream),
                                    call.allow_tf32};
  // A training loop makes the same few calls in every step, and finds them here with no lock.
  struct Remembered {
    Circumstances circumstances;
    Problem problem;
    Resolved resolved;
  };
  thread_local std::array<Remembered, 8> recent;
  thread_local size_t oldest = 0;
  for (const Remembered& known : recent) {
    if (known.circumstances != circumstances || known.problem != call.problem) continue;
    telemetry_.calls()->memory_hits.fetch_add(1, std::memory_order_relaxed);
    return known.resolved;
  }

  GRPOJIT_RETURN_IF_ERROR(settings_.status);
  if (!is_named(circumstances.autotune)) return invalid("autotune is none of its values");
  const jit::DeviceInfo& info = device.info();
  const FusedGate::Verdict verdict =
      fused_gate_.decide(call, budget, circumstances.route, circumstances.autotune, device, stream);
  head::Budget allowed = budget;
  allowed.may_fuse = verdict.may_fuse;
  GRPOJIT_ASSIGN_OR_RETURN(
      head::Schedule schedule,
      ops::choose_schedule(call.problem, info, call.shape, allowed, circumstances.route));
  schedule = head::with_product_scratch(call, info, allowed, schedule);
  schedule = head::with_staircase(call, info, allowed, circumstances.route, schedule);
  recorder_.record(call.problem, info.target);
  const auto choice = tuner_.choose(
      tune::request_for(call, schedule, budget, circumstances.autotune, device, {stream}));
  if (absl::IsNotFound(choice.status()))
    return explain_miss(choice.status(), call.problem, info.target);
  if (!choice.ok()) return choice.status();
  const head::Buffers sizes = head::lay_out(call.problem, info.target, call.shape, schedule);
  const Resolved resolved{.schedule = schedule,
                          .workspace_bytes = sizes.workspace_bytes,
                          .saved_bytes = sizes.saved_bytes,
                          .kernels = choice->kernels,
                          .is_tuning = choice->is_tuning};
  if (!choice->is_tuning && verdict.settled)
    recent[oldest++ % recent.size()] = {circumstances, call.problem, resolved};
  return resolved;
}

absl::Status Engine::run(const Arguments& args, const PlanOptions& options, const Launch& launch,
                         jit::Device& device) {
  head::Call call;
  GRPOJIT_RETURN_IF_ERROR(ops::describe_call(args, ops::Purpose::kRun, call));
  call.allow_tf32 = options.allow_tf32;
  return device.enter(launch.stream, [&]() -> absl::Status {
    GRPOJIT_ASSIGN_OR_RETURN(
        const Resolved resolved,
        resolve(call, options, budget_for(call, options, launch, device.info()), device,
                launch.stream));
    telemetry_.calls()->count(resolved.schedule.route);
    const auto execute = [&](const Launch& where) {
      if (!resolved.is_tuning)
        return ops::execute(call, resolved.schedule, **resolved.kernels, device, where);
      return tuner_.take_turn(tune::request_for(call, resolved.schedule,
                                                budget_for(call, options, where, device.info()),
                                                Autotune::kBackground, device, where),
                              [&](const kernels::KernelSet& kernels, jit::Device& timed) {
                                return ops::execute(call, resolved.schedule, kernels, timed, where);
                              });
    };
    const size_t bytes = launch.workspace.data != nullptr ? 0 : resolved.workspace_bytes;
    if (bytes == 0) return execute(launch);
    GRPOJIT_ASSIGN_OR_RETURN(void* workspace, device.allocate(bytes, launch.stream));
    // The caller's all_reduce may throw.
    const absl::Cleanup release = [&] { device.release(workspace, launch.stream).IgnoreError(); };
    return execute({.stream = launch.stream, .workspace = {.data = workspace, .bytes = bytes}});
  });
}

absl::StatusOr<std::shared_ptr<const Plan::State>> Engine::plan(const Arguments& args,
                                                                const PlanOptions& options,
                                                                jit::Device& device) {
  head::Call call;
  GRPOJIT_RETURN_IF_ERROR(ops::describe_call(args, ops::Purpose::kPlan, call));
  call.allow_tf32 = options.allow_tf32;
  const size_t limit = options.workspace_limit.value_or(device.info().default_workspace_limit);
  Resolved resolved;
  GRPOJIT_RETURN_IF_ERROR(device.enter(options.stream, [&]() -> absl::Status {
    GRPOJIT_ASSIGN_OR_RETURN(resolved,
                             resolve(call, options, {.limit = limit}, device, options.stream));
    return absl::OkStatus();
  }));
  auto state =
      std::make_shared<Plan::State>(Plan::State{.problem = call.problem,
                                                .shape = call.shape,
                                                .schedule = resolved.schedule,
                                                .kernels = *resolved.kernels,
                                                .calls = telemetry_.calls(),
                                                .device = &device,
                                                .options = options,
                                                .limit = limit,
                                                .workspace_bytes = resolved.workspace_bytes,
                                                .saved_bytes = resolved.saved_bytes});
  state->options.route = head::saved_route(call).value_or(options.route);
  return state;
}

absl::StatusOr<head::SavedBound> bound_saved_state(const Arguments& args,
                                                   const PlanOptions& options,
                                                   const jit::DeviceInfo& device) {
  SavedState unsized;
  Arguments saving = args;
  saving.saved = &unsized;
  head::Call call;
  GRPOJIT_RETURN_IF_ERROR(ops::describe_call(saving, ops::Purpose::kPlan, call));
  // Where the fused route may yet be closed, the portable one's larger state serves either.
  const head::Budget budget{
      .limit = options.workspace_limit.value_or(device.default_workspace_limit),
      .may_fuse = !device.target.fused_needs_proof || kernels::uses_wgmma(options.route)};
  return head::bound_saved_state(call, device, budget, options.route);
}

absl::StatusOr<Prewarm> Engine::prewarm(const Manifest& manifest, const PrewarmOptions& options) {
  GRPOJIT_RETURN_IF_ERROR(settings_.status);
  return prewarmer_.start(manifest, options);
}

}  // namespace grpojit
