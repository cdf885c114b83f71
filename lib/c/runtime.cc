#include <absl/strings/str_split.h>

#include "lib/base/version.h"
#include "lib/c/arguments.h"

// NOLINTNEXTLINE(readability-identifier-naming): it is C's name.
struct grpojit_plan {
  std::shared_ptr<const grpojit::Plan::State> state;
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

absl::StatusOr<CallOptions> call_options_of(const grpojit_call_options* pointer) {
  if (pointer == nullptr) return CallOptions{};
  grpojit_call_options given;
  GRPOJIT_RETURN_IF_ERROR(read_struct("options", pointer, given));
  return CallOptions{
      .plan = {.device = {.kind = static_cast<DeviceKind>(given.device_kind),
                          .index = given.device_index},
               .workspace_limit =
                   given.workspace_limit != 0 ? std::optional(given.workspace_limit) : std::nullopt,
               .route = static_cast<Route>(given.route),
               .allow_tf32 = given.allow_tf32 != 0,
               .autotune = to_autotune(given.autotune),
               .stream = given.stream},
      .launch = {.stream = given.stream,
                 .workspace = {.data = given.workspace, .bytes = given.workspace_bytes}}};
}

// Calls `use(arguments, options, device)`.
template <typename Use>
absl::Status with_call(const grpojit_runtime* runtime, int32_t operation, const grpojit_args* args,
                       const grpojit_call_options* options, Use use) {
  GRPOJIT_RETURN_IF_ERROR(require({{"runtime", runtime}}));
  GRPOJIT_ASSIGN_OR_RETURN(const CallOptions call, call_options_of(options));
  return with_arguments(operation, args, [&](const Arguments& flat) -> absl::Status {
    GRPOJIT_ASSIGN_OR_RETURN(jit::Device * device, open_device(call.plan.device));
    return use(flat, call, *device);
  });
}

}  // namespace
}  // namespace grpojit::c

using grpojit::Arguments;
using grpojit::c::call_options_of;
using grpojit::c::guarded;
using grpojit::c::require;
using grpojit::c::with_call;
using grpojit::c::write_struct;

const char* grpojit_version(void) { return grpojit::kVersion; }

int32_t grpojit_cuda_device_count(void) { return grpojit::cuda_device_count(); }

int64_t grpojit_tree_index_size(int64_t tokens) { return grpojit::tree_index_size(tokens); }

grpojit_error* grpojit_runtime_create(const grpojit_runtime_options* options,
                                      grpojit_runtime** runtime) {
  return guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(require({{"runtime", static_cast<void*>(runtime)}}));
    grpojit_runtime_options given{};
    if (options != nullptr)
      GRPOJIT_RETURN_IF_ERROR(grpojit::c::read_struct("options", options, given));
    *runtime = new grpojit_runtime(grpojit::c::runtime_options_of(given));
    return absl::OkStatus();
  });
}

void grpojit_runtime_destroy(grpojit_runtime* runtime) { delete runtime; }

grpojit_error* grpojit_runtime_counters(const grpojit_runtime* runtime,
                                        grpojit_counters* counters) {
  return guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(require({{"runtime", runtime}}));
    const grpojit::Counters now = runtime->counters();
    grpojit_counters copy{.compiles = now.compiles,
                          .disk_hits = now.disk_hits,
                          .memory_hits = now.memory_hits,
                          .tunings = now.tunings,
                          .tuning_hits = now.tuning_hits,
                          .compile_seconds = now.compile_seconds,
                          .tuning_seconds = now.tuning_seconds};
    std::ranges::copy(now.calls_by_route, copy.calls_by_route);
    return write_struct("counters", counters, copy);
  });
}

grpojit_error* grpojit_run(grpojit_runtime* runtime, int32_t operation, const grpojit_args* args,
                           const grpojit_call_options* options) {
  const auto run = [&](const Arguments& flat, const auto& call, auto& device) {
    return runtime->run(flat, call.plan, call.launch, device);
  };
  return guarded([&] { return with_call(runtime, operation, args, options, run); });
}

grpojit_error* grpojit_plan_create(grpojit_runtime* runtime, int32_t operation,
                                   const grpojit_args* args, const grpojit_call_options* options,
                                   grpojit_plan** plan) {
  const auto create = [&](const Arguments& flat, const auto& call, auto& device) -> absl::Status {
    GRPOJIT_RETURN_IF_ERROR(require({{"plan", static_cast<void*>(plan)}}));
    GRPOJIT_ASSIGN_OR_RETURN(const auto state, runtime->plan(flat, call.plan, device));
    *plan = new grpojit_plan{.state = state, .explanation = grpojit::Plan(state).explain()};
    return absl::OkStatus();
  };
  return guarded([&] { return with_call(runtime, operation, args, options, create); });
}

void grpojit_plan_destroy(grpojit_plan* plan) { delete plan; }

grpojit_error* grpojit_plan_describe(const grpojit_plan* plan, grpojit_plan_info* info) {
  return guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(require({{"plan", plan}}));
    const grpojit::Plan own(plan->state);
    return write_struct("info", info,
                        {.workspace_bytes = own.workspace_bytes(),
                         .saved_bytes = own.saved_bytes(),
                         .max_tokens = own.max_tokens(),
                         .route = static_cast<int64_t>(own.route()),
                         .explanation = plan->explanation.c_str(),
                         .workspace_limit = own.workspace_limit()});
  });
}

grpojit_error* grpojit_plan_run(const grpojit_plan* plan, const grpojit_args* args,
                                const grpojit_call_options* options) {
  return guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(require({{"plan", plan}}));
    GRPOJIT_ASSIGN_OR_RETURN(const auto call, call_options_of(options));
    return grpojit::c::with_arguments(
        static_cast<int32_t>(plan->state->operation), args,
        [&](const Arguments& flat) { return plan->state->run(flat, call.launch); });
  });
}

grpojit_error* grpojit_saved_state_bound(grpojit_runtime* runtime, int32_t operation,
                                         const grpojit_args* args,
                                         const grpojit_call_options* options,
                                         grpojit_saved_bound* bound) {
  const auto find = [&](const Arguments& flat, const auto& call, auto& device) -> absl::Status {
    GRPOJIT_ASSIGN_OR_RETURN(const auto own,
                             grpojit::bound_saved_state(flat, call.plan, device.info()));
    return write_struct("bound", bound,
                        {.min_tokens = own.min_tokens,
                         .max_tokens = own.max_tokens,
                         .fixed_bytes = own.fixed_bytes,
                         .bytes_per_token = own.bytes_per_token});
  };
  return guarded([&] { return with_call(runtime, operation, args, options, find); });
}
