#include <absl/strings/str_format.h>

#include <algorithm>

#include "lib/runtime/engine.h"
#include "tools/commands/commands.h"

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

// Plans one operation of a model over contiguous tensors, with every gradient.
absl::Status plan_for(Engine& engine, const PrewarmProblem& model, const ops::Descriptor& operation,
                      int64_t count, const PlanOptions& options, jit::Device& device) {
  const int64_t positions = count % 1024 == 0 ? 1024 : count;
  const int64_t sequences = count / positions;
  const LogitTransform transform{.logit_softcap =
                                     model.softcap ? std::optional(30.0) : std::nullopt};
  Objective objective = model.objective;
  objective.max_completion_length = objective.max_completion_length.value_or(positions);
  const Head head;
  const VocabShard whole;
  SavedState saved;
  Arguments args{.operation = operation.kind.id,
                 .transform = &transform,
                 .objective = &objective,
                 .head = &head,
                 .shard = &whole,
                 .saved = operation.kind.task == OperationKind::Task::kBackward ? &saved : nullptr};
  const auto give = [&](std::initializer_list<tensor::Id> ids, DType dtype,
                        std::initializer_list<int64_t> shape) {
    for (const tensor::Id id : ids) {
      if (operation.signature.tensors.all.contains(id))
        args.tensors.set(id, {nullptr, dtype, shape});
    }
  };
  give({tensor::kLogits, tensor::kGradLogits}, model.dtype, {sequences, positions, model.vocab});
  give({tensor::kHidden, tensor::kGradHidden}, model.dtype, {sequences, positions, model.hidden});
  give({tensor::kWeight, tensor::kGradWeight}, model.dtype, {model.vocab, model.hidden});
  if (model.bias) give({tensor::kBias}, model.dtype, {model.vocab});
  give({tensor::kTokenIds}, DType::kInt64, {sequences, positions});
  give(
      {tensor::kAdvantages, tensor::kOldLogprobs, tensor::kSamplingLogprobs, tensor::kGradLogprobs},
      DType::kFloat32, {sequences, positions});
  if (objective.beta != 0 || objective.surrogate)
    give({tensor::kRefLogprobs}, DType::kFloat32, {sequences, positions});
  return engine.plan(args, options, device).status();
}

absl::StatusOr<std::vector<const ops::Descriptor*>> operations_for(const TuneOptions& options,
                                                                   const PrewarmProblem& model) {
  const auto obstacle = [&](const ops::Descriptor* operation) {
    const Problem problem{.op = &operation->kind};
    if (!problem.has_tokens() || problem.is_sampler())
      return invalid(problem.op->name, " has nothing to tune");
    if (problem.is_linear() && model.hidden == 0)
      return invalid(problem.op->name, " needs --hidden");
    return absl::OkStatus();
  };
  std::vector<const ops::Descriptor*> operations;
  for (const std::string& name : options.ops) {
    GRPOJIT_ASSIGN_OR_RETURN(operations.emplace_back(), ops::parse_operation("--op", name));
    GRPOJIT_RETURN_IF_ERROR(obstacle(operations.back()));
  }
  if (!operations.empty()) return operations;
  // A loss goes first, since it has the most kernels that the others share.
  std::ranges::copy_if(ops::kOperations, std::back_inserter(operations),
                       [&](const auto* each) { return obstacle(each).ok(); });
  std::ranges::partition(
      operations, [](const auto* each) { return each->kind.task == OperationKind::Task::kLoss; });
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
    GRPOJIT_ASSIGN_OR_RETURN(const auto operations, operations_for(options, model));
    for (const ops::Descriptor* operation : operations) {
      for (const int tokens : options.tokens) {
        const double before = engine.counters().tuning_seconds;
        GRPOJIT_RETURN_IF_ERROR(plan_for(engine, model, *operation, tokens, plan, *device));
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
