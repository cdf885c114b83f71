#include <absl/strings/str_format.h>

#include <algorithm>

#include "lib/op/resources.h"
#include "lib/runtime/engine.h"
#include "tools/commands/commands.h"
#include "tools/commands/model_call.h"

namespace grpojit::tools {
namespace {

using op::Family;

enum class Format : uint8_t { kSummary, kSource, kAssembly, kBinary };

Names names_of(Format /*type*/) {
  static constexpr std::string_view kNames[] = {"summary", "source", "ptx", "cubin"};
  return kNames;
}

absl::StatusOr<op::Plan> plan_of(const EmitOptions& options, const Target& target) {
  GRPOJIT_ASSIGN_OR_RETURN(const op::Descriptor* operation,
                           registry::parse_operation("op", options.op));
  const char* name = operation->name;
  const bool has_hidden = takes(*operation, tensor::kHidden);
  const bool has_vocab = takes(*operation, tensor::kTokenIds);
  if (!has_hidden && (options.hidden > 0 || options.bias || options.with_tolerance))
    return invalid(name, " takes no --hidden, --bias or --with-tolerance; see --op");
  if (!has_vocab && (options.vocab != 0 || !options.settings.empty()))
    return invalid(name, " takes no --vocab or --set");
  if (has_vocab && options.vocab == 0) return invalid(name, " needs --vocab");
  if (has_hidden && options.hidden == 0) return invalid(name, " needs --hidden");

  PrewarmProblem model{.vocab = options.vocab, .hidden = options.hidden, .bias = options.bias};
  LogitTransform transform;
  GRPOJIT_RETURN_IF_ERROR(apply_settings(options.settings, model.objective, transform));
  GRPOJIT_ASSIGN_OR_RETURN(model.dtype, parse_model_dtype("dtype", options.dtype));
  GRPOJIT_ASSIGN_OR_RETURN(const Route route, parse_name<Route>("route", options.route));
  ModelCall call(*operation, model, /*tokens=*/1);
  call.settings.transform = transform;
  if (options.with_tolerance) call.settings.head.gradient_tolerance = 0.01;
  GRPOJIT_ASSIGN_OR_RETURN(const auto checked,
                           registry::check_call(call.arguments, op::Purpose::kPlan));
  return checked->plan({.target = target}, {.route = route});
}

absl::StatusOr<std::vector<Family>> chosen_families(const EmitOptions& options,
                                                    const std::vector<Family>& all) {
  if (options.family.empty()) return all;
  std::vector<std::string_view> names(all.size());
  std::ranges::transform(all, names.begin(), [](Family family) { return family->name; });
  GRPOJIT_ASSIGN_OR_RETURN(const size_t index,
                           find_name("family for this problem and route", options.family, names));
  return std::vector{all[index]};
}

absl::StatusOr<op::Config> chosen_config(const EmitOptions& options, Family family,
                                         const op::Problem& problem, const Target& target) {
  if (options.config.empty()) return family->configs(problem, target).front();
  GRPOJIT_ASSIGN_OR_RETURN(const op::Config config, op::parse_config(options.config));
  GRPOJIT_RETURN_IF_ERROR(op::check_config(family, problem, target, config));
  return config;
}

std::string summarise(Family family, const op::Config& config, const op::Specialisation& built,
                      const jit::Compiled& compiled) {
  std::string text = absl::StrFormat("%s %s (%d bytes)\n", std::string(family->name), config.text(),
                                     compiled.binary.size());
  for (const op::KernelResources& kernel : op::parse_resources(compiled.log)) {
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
  GRPOJIT_ASSIGN_OR_RETURN(const op::Plan plan, plan_of(options, target));
  const op::Problem& problem = plan.problem;
  GRPOJIT_ASSIGN_OR_RETURN(std::vector<Family> families, chosen_families(options, plan.families));
  if (!options.config.empty() && options.family.empty()) return invalid("--config needs --family");
  if (format == Format::kBinary && options.out.empty())
    return invalid("--format ", options.format, " needs --out");
  // Modules cannot be joined, so without a family these formats give the one that does most.
  if (format != Format::kSummary) {
    const auto heaviest = std::ranges::find_if(families, [](Family family) {
      return family->name == "scores" || family->name == "row_one_pass" ||
             family->name == "row_statistics";
    });
    families = {heaviest != families.end() ? *heaviest : families.front()};
  }

  std::string summary = concat(problem.text, " for ", target.name, "\n");
  std::string output;
  for (const Family family : families) {
    GRPOJIT_ASSIGN_OR_RETURN(const op::Config config,
                             chosen_config(options, family, problem, target));
    const op::Specialisation built = op::specialise(family, problem, target, config);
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
