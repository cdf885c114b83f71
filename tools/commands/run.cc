#include <absl/strings/str_format.h>

#include <filesystem>

#include "tools/case/compare.h"
#include "tools/case/staged_case.h"
#include "tools/commands/commands.h"

namespace grpojit::tools {
namespace {

absl::Status check(const Case& source, const Arrays& results) {
  std::string failures;
  for (const Comparison& comparison : compare(results, source.expected, source.rows().dtype)) {
    absl::PrintF("%s\n", comparison.text());
    if (!comparison.passed()) failures += concat(failures.empty() ? "" : ", ", comparison.name);
  }
  if (!failures.empty()) return absl::AbortedError(concat("the check failed for ", failures));
  absl::PrintF("check passed\n");
  return absl::OkStatus();
}

}  // namespace

absl::Status run_command(const RunOptions& options) {
  GRPOJIT_ASSIGN_OR_RETURN(const PlanOptions plan,
                           parse_plan_options(options, options.route, options.workspace_limit));
  GRPOJIT_ASSIGN_OR_RETURN(Case source, read_case(options.path));
  GRPOJIT_RETURN_IF_ERROR(apply_settings(options.settings, source.objective, source.transform));
  if (options.check && source.expected.empty())
    return invalid(options.path, " has no expected.* tensors to check against");
  if (std::error_code ignored; std::filesystem::equivalent(options.path, options.out, ignored)) {
    return invalid("--out would overwrite the case itself");
  }
  if (options.out == "-") return invalid("--out needs a file, since the report goes to stdout");

  GRPOJIT_ASSIGN_OR_RETURN(jit::Device * device, open_device(plan.device));
  Engine engine(options.runtime_options());
  Stage stage(*device);
  GRPOJIT_ASSIGN_OR_RETURN(const CaseRun run, source.is_loss()
                                                  ? run_case(engine, source, plan, stage)
                                                  : run_case_logprobs(engine, source, plan, stage));

  const Counters counters = engine.counters();
  absl::PrintF("%s%s on %s: %s\n", source.is_linear() ? "linear_" : "",
               source.is_loss() ? "grpo_loss" : "logprobs", device->info().model, run.plan);
  absl::PrintF("kernels: %d compiled, %d from the cache\n", counters.compiles, counters.disk_hits);
  for (const TensorInfo& info : kTensors) {
    if (info.axes == Axes::kScalar && run.results.contains(info.name))
      absl::PrintF("%-16s %.8g\n", info.name, run.results.at(info.name).get(0));
  }
  if (!options.out.empty())
    GRPOJIT_RETURN_IF_ERROR(write_output(options.out, encode_safetensors({run.results})));
  return options.check ? check(source, run.results) : absl::OkStatus();
}

}  // namespace grpojit::tools
