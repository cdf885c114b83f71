#include <absl/strings/str_format.h>

#include <algorithm>

#include "lib/base/elements.h"
#include "lib/kernels/resources.h"
#include "lib/runtime/engine.h"
#include "tools/commands/commands.h"

namespace grpojit::tools {
namespace {

using kernels::Family;

enum class Format : uint8_t { kSummary, kSource, kAssembly, kBinary };

Names names_of(Format /*type*/) {
  static constexpr std::string_view kNames[] = {"summary", "source", "ptx", "cubin"};
  return kNames;
}

// With contiguous tensors and every gradient.
absl::StatusOr<Problem> problem_of(const EmitOptions& options) {
  Problem problem;
  GRPOJIT_ASSIGN_OR_RETURN(const ops::Descriptor* operation,
                           ops::parse_operation("op", options.op));
  problem.op = &operation->kind;
  if (!problem.is_linear() && (options.hidden > 0 || options.bias || options.with_tolerance))
    return invalid(problem.op->name, " takes no --hidden, --bias or --with-tolerance; see --op");
  if (!problem.has_tokens()) {
    if (options.vocab == 0 && options.settings.empty()) return problem;
    return invalid(problem.op->name, " takes no --vocab or --set");
  }
  if (options.vocab == 0) return invalid(problem.op->name, " needs --vocab");
  if (problem.is_linear() && options.hidden == 0)
    return invalid(problem.op->name, " needs --hidden");
  Objective objective;
  LogitTransform transform;
  GRPOJIT_RETURN_IF_ERROR(apply_settings(options.settings, objective, transform));
  GRPOJIT_ASSIGN_OR_RETURN(problem.dtype, parse_model_dtype("dtype", options.dtype));
  problem.vocab = options.vocab;
  problem.hidden = options.hidden;
  problem.aligned = (problem.is_linear() ? problem.hidden : problem.vocab) *
                        size_of(problem.dtype) % abi::kPackBytes ==
                    0;
  problem.softcap = transform.logit_softcap.has_value();
  problem.bias = options.bias;
  problem.grad_input = problem.is_loss() || problem.is_backward();
  problem.grad_weight = problem.grad_input && problem.is_linear();
  problem.has_tolerance = problem.grad_weight && options.with_tolerance;
  if (problem.is_loss()) {
    GRPOJIT_ASSIGN_OR_RETURN(problem.objective, form_of(objective, objective.beta != 0));
  }
  return problem;
}

absl::StatusOr<std::vector<Family>> chosen_families(const EmitOptions& options,
                                                    const Problem& problem, const Target& target) {
  GRPOJIT_ASSIGN_OR_RETURN(const Route wanted, parse_name<Route>("route", options.route));
  GRPOJIT_ASSIGN_OR_RETURN(
      const head::Schedule schedule,
      ops::choose_schedule(problem, {.target = target}, {.tokens = 1, .sequences = 1, .longest = 1},
                           {}, wanted));
  std::vector<Family> all = ops::families_for(problem, target, schedule.route);
  if (options.family.empty()) return all;
  std::vector<std::string_view> names(all.size());
  std::ranges::transform(all, names.begin(), name_of<Family>);
  GRPOJIT_ASSIGN_OR_RETURN(const size_t index,
                           find_name("family for this problem and route", options.family, names));
  return std::vector{all[index]};
}

absl::StatusOr<kernels::Config> chosen_config(const EmitOptions& options, Family family,
                                              const Problem& problem, const Target& target) {
  if (options.config.empty()) return kernels::configs_of(family, problem, target).front();
  GRPOJIT_ASSIGN_OR_RETURN(const kernels::Config config, kernels::parse_config(options.config));
  GRPOJIT_RETURN_IF_ERROR(kernels::check_config(family, problem, target, config));
  return config;
}

std::string summarise(Family family, const kernels::Config& config,
                      const kernels::Specialisation& built, const jit::Compiled& compiled) {
  std::string text = absl::StrFormat("%s %s (%d bytes)\n", std::string(name_of(family)),
                                     config.text(), compiled.binary.size());
  for (const kernels::KernelResources& kernel : kernels::parse_resources(compiled.log)) {
    text += absl::StrFormat(
        "  %-24s %3d registers, %d bytes of spills, %d of stack, %d of shared memory\n",
        kernel.name, kernel.registers, kernel.spill_bytes, kernel.stack_bytes,
        kernel.static_shared_bytes + built.source.shared_bytes);
  }
  return text;
}

}  // namespace

absl::Status emit_command(const EmitOptions& options) {
  GRPOJIT_ASSIGN_OR_RETURN(const Format format, parse_name<Format>("format", options.format));
  GRPOJIT_ASSIGN_OR_RETURN(const Target target, parse_target(options.arch));
  GRPOJIT_ASSIGN_OR_RETURN(const Problem problem, problem_of(options));
  GRPOJIT_ASSIGN_OR_RETURN(std::vector<Family> families, chosen_families(options, problem, target));
  if (!options.config.empty() && options.family.empty()) return invalid("--config needs --family");
  if (format == Format::kBinary && options.out.empty())
    return invalid("--format ", options.format, " needs --out");
  // Modules cannot be joined, so without a family these formats give the one that does most.
  if (format != Format::kSummary) {
    const auto heaviest = std::ranges::find_if(families, [](Family family) {
      return family == Family::kScores || family == Family::kRowOnePass ||
             family == Family::kRowStatistics;
    });
    families = {heaviest != families.end() ? *heaviest : families.front()};
  }

  std::string summary = concat(problem.text(), " for ", target.name, "\n");
  std::string output;
  for (const Family family : families) {
    GRPOJIT_ASSIGN_OR_RETURN(const kernels::Config config,
                             chosen_config(options, family, problem, target));
    const kernels::Specialisation built = kernels::specialise(family, problem, target, config);
    if (format == Format::kSource) return write_output(options.out, built.source.text);
    GRPOJIT_ASSIGN_OR_RETURN(
        jit::Compiled compiled,
        compiler_for(target).compile(built.source.text, built.source.compiled_for(target),
                                     /*listing=*/true));
    summary += summarise(family, config, built, compiled);
    output = std::move(format == Format::kAssembly ? compiled.assembly : compiled.binary);
  }
  if (format == Format::kSummary) return write_output(options.out, summary);
  absl::FPrintF(options.out.empty() || options.out == "-" ? stderr : stdout, "%s", summary);
  return write_output(options.out, output);
}

}  // namespace grpojit::tools
