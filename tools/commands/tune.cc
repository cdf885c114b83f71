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
absl::StatusOr<Plan> plan_for(Engine& engine, const PrewarmProblem& model, Op op, int64_t count,
                              const PlanOptions& options, jit::Device& device) {
  const int64_t positions = count % 1024 == 0 ? 1024 : count;
  const auto per_token = [&](DType dtype) {
    return Tensor(nullptr, dtype, {count / positions, positions});
  };
  const Tensor logits(nullptr, model.dtype, {count / positions, positions, model.vocab});
  const Tensor hidden(nullptr, model.dtype, {count / positions, positions, model.hidden});
  const Tensor weight(nullptr, model.dtype, {model.vocab, model.hidden});
  const Tensor floats = per_token(DType::kFloat32);
  const Head head{hidden, weight,
                  model.bias ? Tensor(nullptr, model.dtype, {model.vocab}) : Tensor{}};
  const Tokens tokens{per_token(DType::kInt64)};
  const Rollout rollout{floats, floats,
                        model.objective.beta != 0 || model.objective.surrogate ? floats : Tensor{}};
  const LogitTransform transform{.logit_softcap =
                                     model.softcap ? std::optional(30.0) : std::nullopt};
  Objective objective = model.objective;
  objective.max_completion_length = objective.max_completion_length.value_or(positions);
  SavedState saved;
  const auto plan = [&](ArgsRef args) { return engine.plan(args, options, device); };
  switch (op) {
    case Op::kLogprobs:
      return plan(LogprobsArgs{logits, tokens, transform});
    case Op::kLogprobsBackward:
      return plan(LogprobsBackwardArgs{logits, tokens, transform, {floats}, logits});
    case Op::kGrpoLoss:
      return plan(GrpoLossArgs{logits, tokens, rollout, transform, objective, {}, logits});
    case Op::kLinearLogprobs:
      return plan(LinearLogprobsArgs{head, tokens, transform});
    case Op::kLinearLogprobsBackward:
      return plan(
          LinearLogprobsBackwardArgs{head, tokens, transform, {floats}, {hidden, weight}, &saved});
    case Op::kLinearGrpoLoss:
      return plan(
          LinearGrpoLossArgs{head, tokens, rollout, transform, objective, {}, {hidden, weight}});
    default:
      return invalid(name_of(op), " has nothing to tune");
  }
}

absl::StatusOr<std::vector<Op>> operations_for(const TuneOptions& options,
                                               const PrewarmProblem& model) {
  std::vector<Op> ops;
  for (const std::string& name : options.ops) {
    GRPOJIT_ASSIGN_OR_RETURN(ops.emplace_back(), parse_name<Op>("--op", name));
    if (Problem{ops.back()}.is_linear() && model.hidden == 0)
      return invalid(name_of(ops.back()), " needs --hidden");
  }
  if (!ops.empty()) return ops;
  ops = {Op::kGrpoLoss, Op::kLogprobs, Op::kLogprobsBackward};
  if (model.hidden > 0)
    ops.insert(ops.end(), {Op::kLinearGrpoLoss, Op::kLinearLogprobs, Op::kLinearLogprobsBackward});
  return ops;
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
  Engine engine(runtime, {.ignore_stored_records = true, .on_tuned = print_ranking});
  double longest = 0;
  for (const PrewarmProblem& model : manifest.problems) {
    GRPOJIT_ASSIGN_OR_RETURN(const std::vector<Op> ops, operations_for(options, model));
    for (const Op op : ops) {
      for (const int tokens : options.tokens) {
        const double before = engine.counters().tuning_seconds;
        GRPOJIT_RETURN_IF_ERROR(plan_for(engine, model, op, tokens, plan, *device).status());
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
