#include "lib/runtime/engine.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_replace.h>

#include "lib/prewarm/manifest.h"

namespace grpojit {
namespace {

cache::StoreOptions warning_through(Telemetry& telemetry, cache::StoreOptions options) {
  options.warn = [&telemetry](const std::string& message) {
    telemetry.log(LogLevel::kWarning, message);
  };
  return options;
}

op::Constraints constraints_of(const PlanOptions& options, size_t default_limit) {
  return {.limit = options.workspace_limit.value_or(default_limit),
          .route = options.route,
          .allow_tf32 = options.allow_tf32};
}

op::Constraints constraints_of(const op::Call& call, const PlanOptions& options,
                               const Buffer& workspace, const jit::DeviceInfo& device) {
  const bool has_workspace = workspace.data != nullptr;
  op::Constraints constraints =
      constraints_of(options, has_workspace ? SIZE_MAX : device.default_workspace_limit);
  if (has_workspace) constraints.workspace = workspace.bytes;
  if (const Buffer* saved = call.saved_state()) constraints.saved = saved->bytes;
  return constraints;
}

}  // namespace

Engine::Engine(const RuntimeOptions& options, const TunerHooks& hooks)
    : settings_(settings_for(options)),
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

absl::Status Engine::explain_miss(const absl::Status& miss, const op::Call& call,
                                  const Target& target) const {
  // Any model covers the operations that have no vocabulary.
  const PrewarmProblem model = call.model().value_or(PrewarmProblem{.vocab = 1});
  std::string arguments = prewarm_arguments(model);
  std::string first;
  if (arguments.empty()) {
    arguments = "manifest.json";
    first = concat("Record the ", model.objective.surrogate ? "surrogate" : "call",
                   " with GRPOJIT_RECORD_MANIFEST=manifest.json. ");
  }
  arguments += concat(" --arch ", target.name);
  if (const std::string& directory = settings_.store.directory; !directory.empty())
    arguments += concat(" --cache-dir '", absl::StrReplaceAll(directory, {{"'", "'\\''"}}), "'");
  return absl::UnavailableError(concat(miss.message(),
                                       ", and GRPOJIT_NO_COMPILE forbids compiling it. ", first,
                                       "To add it, run: grpojit prewarm ", arguments));
}

absl::StatusOr<ReadyPlan> Engine::prepare(const op::Call& call, const op::Constraints& constraints,
                                          std::optional<Autotune> autotune, jit::Device& device,
                                          jit::Stream stream) {
  const Autotune mode = autotune.value_or(settings_.autotune);
  const Circumstances circumstances{serial_, &device, constraints, mode, device.partition(stream)};
  RecentPlans& recent = RecentPlans::of_this_thread();
  if (const ReadyPlan* known = recent.find(circumstances, call)) {
    telemetry_.calls()->memory_hits.fetch_add(1, std::memory_order_relaxed);
    return *known;
  }

  GRPOJIT_RETURN_IF_ERROR(settings_.status);
  if (!is_named(mode)) return invalid("autotune is none of its values");
  const jit::DeviceInfo& info = device.info();
  const FusedGate::Verdict verdict = fused_gate_.decide(call, constraints, mode, device, stream);
  op::Constraints gated = constraints;
  gated.may_fuse = verdict.may_fuse;
  GRPOJIT_ASSIGN_OR_RETURN(op::Plan plan, call.plan(info, gated));
  recorder_.record(call, info.target);
  const auto choice = tuner_.choose({call, plan, constraints, mode, device, {stream}});
  if (absl::IsNotFound(choice.status())) return explain_miss(choice.status(), call, info.target);
  if (!choice.ok()) return choice.status();
  ReadyPlan ready{std::make_shared<op::Plan>(std::move(plan)), choice->kernels, choice->is_tuning};
  if (!ready.is_tuning && verdict.settled) recent.add(circumstances, ready);
  return ready;
}

absl::Status Engine::run(const Arguments& args, const PlanOptions& options, const Launch& launch,
                         jit::Device& device) {
  GRPOJIT_ASSIGN_OR_RETURN(const auto call, registry::check_call(args, op::Purpose::kRun));
  return device.enter(launch.stream, [&]() -> absl::Status {
    op::Constraints constraints = constraints_of(*call, options, launch.workspace, device.info());
    GRPOJIT_ASSIGN_OR_RETURN(const ReadyPlan ready,
                             prepare(*call, constraints, options.autotune, device, launch.stream));
    const op::Plan& plan = *ready.plan;
    telemetry_.calls()->count(plan.route);

    Launch own = launch;
    const bool allocates = launch.workspace.data == nullptr && plan.bytes[op::kWorkspace] > 0;
    if (allocates) {
      constraints.workspace = own.workspace.bytes = plan.bytes[op::kWorkspace];
      GRPOJIT_ASSIGN_OR_RETURN(own.workspace.data,
                               device.allocate(own.workspace.bytes, launch.stream));
    }
    // The caller's all_reduce may throw.
    const absl::Cleanup release = [&] {
      if (allocates) device.release(own.workspace.data, launch.stream).IgnoreError();
    };
    if (!ready.is_tuning) return op::execute(*call, plan, **ready.kernels, device, own);
    return tuner_.take_turn({*call, plan, constraints, Autotune::kBackground, device, own},
                            [&](const op::KernelSet& kernels, jit::Device& timed) {
                              return op::execute(*call, plan, kernels, timed, own);
                            });
  });
}

absl::StatusOr<std::shared_ptr<const Plan::State>> Engine::plan(const Arguments& args,
                                                                const PlanOptions& options,
                                                                jit::Device& device) {
  GRPOJIT_ASSIGN_OR_RETURN(const auto call, registry::check_call(args, op::Purpose::kPlan));
  const op::Constraints constraints =
      constraints_of(options, device.info().default_workspace_limit);
  ReadyPlan ready;
  GRPOJIT_RETURN_IF_ERROR(device.enter(options.stream, [&]() -> absl::Status {
    GRPOJIT_ASSIGN_OR_RETURN(ready,
                             prepare(*call, constraints, options.autotune, device, options.stream));
    return absl::OkStatus();
  }));
  return std::make_shared<Plan::State>(Plan::State{args.operation, ready.plan, *ready.kernels,
                                                   telemetry_.calls(), &device, constraints.limit});
}

absl::StatusOr<op::SavedBound> bound_saved_state(const Arguments& args, const PlanOptions& options,
                                                 const jit::DeviceInfo& device) {
  SavedState unsized;
  Arguments saving = args;
  saving.saved = &unsized;
  GRPOJIT_ASSIGN_OR_RETURN(const auto call, registry::check_call(saving, op::Purpose::kPlan));
  return call->bound_saved_state(device, constraints_of(options, device.default_workspace_limit));
}

absl::StatusOr<Prewarm> Engine::prewarm(const Manifest& manifest, const PrewarmOptions& options) {
  GRPOJIT_RETURN_IF_ERROR(settings_.status);
  return prewarmer_.start(manifest, options);
}

}  // namespace grpojit
