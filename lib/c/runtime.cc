#include <absl/strings/str_split.h>

#include "lib/base/version.h"
#include "lib/c/arguments.h"

// NOLINTNEXTLINE(readability-identifier-naming): it is C's name.
struct grpojit_plan {
  grpojit::Plan plan;
  int32_t operation;
  std::string explanation;
};

namespace grpojit::c {
namespace {

RuntimeOptions runtime_options_of(const grpojit_runtime_options& given) {
  RuntimeOptions options{.trust_shared_cache = given.trust_shared_cache != 0,
                         .autotune = to_autotune(given.autotune)};
  if (given.cache_dir != nullptr) options.cache_dir = given.cache_dir;
  if (given.read_only_cache_dirs != nullptr)
    options.read_only_cache_dirs = std::vector<std::string>(
        absl::StrSplit(given.read_only_cache_dirs, ':', absl::SkipEmpty()));
  if (given.record_manifest != nullptr) options.record_manifest = given.record_manifest;
  if (given.cache_size_limit != 0) options.cache_size_limit = given.cache_size_limit;
  if (given.autotune_seconds != 0) options.autotune_seconds = given.autotune_seconds;
  if (given.no_compile != 0) options.no_compile = given.no_compile > 0;
  if (given.log == nullptr) return options;
  options.log = [log = given.log, context = given.log_context](LogLevel level,
                                                               std::string_view message) {
    log(context, static_cast<int32_t>(level), std::string(message).c_str());
  };
  return options;
}

struct CallOptions {
  PlanOptions plan;
  Launch launch;
};

absl::StatusOr<CallOptions> call_options_of(const grpojit_call_options* given) {
  if (given == nullptr) return CallOptions{};
  GRPOJIT_RETURN_IF_ERROR(check_size("options", given));
  return CallOptions{
      {{static_cast<DeviceKind>(given->device_kind), given->device_index},
       given->workspace_limit != 0 ? std::optional(given->workspace_limit) : std::nullopt,
       static_cast<Route>(given->route),
       given->allow_tf32 != 0,
       to_autotune(given->autotune),
       given->stream},
      {given->stream, {given->workspace, given->workspace_bytes}}};
}

}  // namespace
}  // namespace grpojit::c

using grpojit::ArgsRef;
using grpojit::c::call_options_of;
using grpojit::c::guarded;
using grpojit::c::require;
using grpojit::c::with_arguments;

const char* grpojit_version(void) { return grpojit::kVersion; }

int32_t grpojit_cuda_device_count(void) { return grpojit::cuda_device_count(); }

grpojit_error* grpojit_runtime_create(const grpojit_runtime_options* options,
                                      grpojit_runtime** runtime) {
  return guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(require({{"runtime", static_cast<void*>(runtime)}}));
    if (options != nullptr) GRPOJIT_RETURN_IF_ERROR(grpojit::c::check_size("options", options));
    *runtime = new grpojit_runtime{grpojit::Runtime(
        grpojit::c::runtime_options_of(options != nullptr ? *options : grpojit_runtime_options{}))};
    return absl::OkStatus();
  });
}

void grpojit_runtime_destroy(grpojit_runtime* runtime) { delete runtime; }

grpojit_error* grpojit_runtime_counters(const grpojit_runtime* runtime,
                                        grpojit_counters* counters) {
  return guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(require({{"runtime", runtime}}));
    const grpojit::Counters now = runtime->runtime.counters();
    grpojit_counters copy{0,           now.compiles,    now.disk_hits,       now.memory_hits,
                          now.tunings, now.tuning_hits, now.compile_seconds, now.tuning_seconds};
    std::ranges::copy(now.calls_by_route, copy.calls_by_route);
    return grpojit::c::fill("counters", counters, copy);
  });
}

grpojit_error* grpojit_run(grpojit_runtime* runtime, int32_t operation, const grpojit_args* args,
                           const grpojit_call_options* options) {
  return guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(require({{"runtime", runtime}}));
    GRPOJIT_ASSIGN_OR_RETURN(const auto call, call_options_of(options));
    return with_arguments(operation, args, [&](ArgsRef own) {
      return runtime->runtime.run(own, call.plan, call.launch);
    });
  });
}

grpojit_error* grpojit_plan_create(grpojit_runtime* runtime, int32_t operation,
                                   const grpojit_args* args, const grpojit_call_options* options,
                                   grpojit_plan** plan) {
  return guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(require({{"runtime", runtime}, {"plan", static_cast<void*>(plan)}}));
    GRPOJIT_ASSIGN_OR_RETURN(const auto call, call_options_of(options));
    return with_arguments(operation, args, [&](ArgsRef own) {
      const grpojit::Result<grpojit::Plan> made = runtime->runtime.plan(own, call.plan);
      if (made.ok()) *plan = new grpojit_plan{*made, operation, made->explain()};
      return made.status();
    });
  });
}

void grpojit_plan_destroy(grpojit_plan* plan) { delete plan; }

grpojit_error* grpojit_plan_describe(const grpojit_plan* plan, grpojit_plan_info* info) {
  return guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(require({{"plan", plan}}));
    const grpojit::Plan& own = plan->plan;
    return grpojit::c::fill("info", info,
                            {0, own.workspace_bytes(), own.saved_bytes(), own.max_tokens(),
                             static_cast<int64_t>(own.route()), plan->explanation.c_str()});
  });
}

grpojit_error* grpojit_plan_run(const grpojit_plan* plan, const grpojit_args* args,
                                const grpojit_call_options* options) {
  return guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(require({{"plan", plan}}));
    GRPOJIT_ASSIGN_OR_RETURN(const auto call, call_options_of(options));
    return with_arguments(plan->operation, args,
                          [&](ArgsRef own) { return plan->plan.run(own, call.launch); });
  });
}
