#include <absl/strings/str_format.h>

#include <algorithm>

#include "lib/runtime/engine.h"
#include "tools/commands/commands.h"
#include "tools/commands/model_call.h"

namespace grpojit::tools {
namespace {

void print_ranking(const std::string& subject, const tune::Contest& contest) {
  std::vector<const tune::Candidate*> ranking;
  ranking.reserve(contest.candidates.size());
  for (const tune::Candidate& candidate : contest.candidates) ranking.push_back(&candidate);
  std::ranges::sort(ranking, {}, [](const auto* candidate) {
    return std::tuple(candidate->seconds == 0, candidate->seconds, candidate);
  });
  absl::PrintF("%s\n", subject);
  for (const tune::Candidate* candidate : ranking) {
    const std::string time = candidate->seconds > 0
                                 ? absl::StrFormat("%.4f ms", candidate->seconds * 1e3)
                                 : (candidate->wrong ? "wrong" : "not timed");
    absl::PrintF("  %12s  %s%s%s\n", time, candidate->loaded.config.text(),
                 candidate == &contest.candidates.front() ? "  default" : "",
                 candidate == &contest.winner() ? "  chosen" : "");
  }
  std::fflush(stdout);
}

absl::StatusOr<std::vector<const op::Descriptor*>> operations_for(const TuneOptions& options,
                                                                  const PrewarmProblem& model) {
  const auto obstacle = [&](const op::Descriptor* operation) {
    // Only the operations that score given tokens have a stand-in.
    if (!operation->required.contains(tensor::kTokenIds) || takes(*operation, tensor::kSeeds))
      return invalid(operation->name, " has nothing to tune");
    if (takes(*operation, tensor::kHidden) && model.hidden == 0)
      return invalid(operation->name, " needs --hidden");
    return absl::OkStatus();
  };
  std::vector<const op::Descriptor*> operations;
  for (const std::string& name : options.ops) {
    GRPOJIT_ASSIGN_OR_RETURN(operations.emplace_back(), registry::parse_operation("--op", name));
    GRPOJIT_RETURN_IF_ERROR(obstacle(operations.back()));
  }
  if (!operations.empty()) return operations;
  std::ranges::copy_if(registry::kOperations, std::back_inserter(operations),
                       [&](const auto* each) { return obstacle(each).ok(); });
  return operations;
}

}  // namespace

absl::Status tune_command(const TuneOptions& options) {
  GRPOJIT_ASSIGN_OR_RETURN(const Manifest manifest, options.to_manifest());
  GRPOJIT_ASSIGN_OR_RETURN(const PlanOptions plan,
                           parse_plan_options(options, options.route, options.workspace_limit));
  GRPOJIT_ASSIGN_OR_RETURN(jit::Device * device, open_device(plan.device));
  RuntimeOptions runtime = options.runtime_options();
  runtime.autotune = Autotune::kOn;
  runtime.autotune_seconds = options.seconds;
  bool warned = false;
  runtime.log = [&warned, log = settings_for(runtime).log](LogLevel level,
                                                           std::string_view message) {
    warned = warned || level == LogLevel::kWarning;
    if (log) log(level, message);
  };
  Engine engine(
      runtime,
      {.ignore_stored_records = true, .ignore_memory_limit = true, .on_tuned = print_ranking});
  double longest = 0;
  for (const PrewarmProblem& model : manifest.problems) {
    if (model.vocab == 0) continue;  // Attention alone, which has nothing to tune.
    GRPOJIT_ASSIGN_OR_RETURN(const auto operations, operations_for(options, model));
    for (const op::Descriptor* operation : operations) {
      for (const int tokens : options.tokens) {
        const double before = engine.counters().tuning_seconds;
        ModelCall call(*operation, model, tokens);
        SavedState saved;
        if (takes(*operation, tensor::kGradLogprobs)) call.arguments.saved = &saved;
        GRPOJIT_RETURN_IF_ERROR(engine.plan(call.arguments, plan, *device).status());
        longest = std::max(longest, engine.counters().tuning_seconds - before);
      }
    }
  }
  const Counters counters = engine.counters();
  if (counters.tunings > 0) {
    absl::PrintF("%d tunings took %.1f s, and the longest %.1f s.\n", counters.tunings,
                 counters.tuning_seconds, longest);
  } else if (!warned) {
    absl::PrintF("Each kernel has one config to be had on %s, so there is nothing to tune.\n",
                 device->info().model);
  }
  return warned ? absl::AbortedError("not all was tuned and recorded") : absl::OkStatus();
}

}  // namespace grpojit::tools
