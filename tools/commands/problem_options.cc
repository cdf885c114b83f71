#include <iostream>

#include "lib/prewarm/manifest.h"
#include "lib/prewarm/model_config.h"
#include "lib/prewarm/vocab_shards.h"
#include "lib/schema/names.h"
#include "tools/commands/commands.h"

namespace grpojit::tools {
namespace {

// Replaces each problem with one for each value, if there are any.
template <typename Value, typename Apply>
absl::Status vary(std::vector<PrewarmProblem>& problems, const std::vector<Value>& values,
                  Apply apply) {
  if (values.empty()) return absl::OkStatus();
  if (problems.size() * values.size() > kMaxManifestProblems)
    return invalid("the lists make more than ", kMaxManifestProblems, " problems");
  std::vector<PrewarmProblem> varied;
  for (const PrewarmProblem& problem : problems) {
    for (const Value& value : values)
      GRPOJIT_RETURN_IF_ERROR(apply(varied.emplace_back(problem), value));
  }
  problems = std::move(varied);
  return absl::OkStatus();
}

auto set_size(int64_t PrewarmProblem::* field) {
  return [field](PrewarmProblem& problem, int size) {
    problem.*field = size;
    return absl::OkStatus();
  };
}

absl::Status set_dtype(PrewarmProblem& problem, const std::string& name) {
  GRPOJIT_ASSIGN_OR_RETURN(problem.dtype, parse_model_dtype("--dtype", name));
  return absl::OkStatus();
}

absl::Status set_loss_type(PrewarmProblem& problem, const std::string& name) {
  GRPOJIT_ASSIGN_OR_RETURN(problem.objective.loss_type, parse_name<LossType>("--loss-type", name));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Manifest> ProblemOptions::to_manifest() const {
  Manifest result;
  std::vector<PrewarmProblem>& problems = result.problems;
  if (!manifest.empty()) {
    GRPOJIT_ASSIGN_OR_RETURN(result, from_public(read_manifest(manifest)));
  }
  // The first of each list stands in for the config's field, and `vary` then brings in the others.
  HeadOverrides given{.vocab = vocabs.empty() ? 0 : vocabs.front(),
                      .hidden = hiddens.empty() ? 0 : hiddens.front()};
  if (!dtypes.empty()) {
    GRPOJIT_ASSIGN_OR_RETURN(given.dtype, parse_model_dtype("--dtype", dtypes.front()));
  }
  for (const std::string& model : models) {
    std::string notes;
    GRPOJIT_ASSIGN_OR_RETURN(const auto heads, load_model(model, given, notes));
    problems.insert(problems.end(), heads.begin(), heads.end());
    if (!notes.empty()) std::cerr << "grpojit: note: " << notes;
  }
  if (manifest.empty() && models.empty()) {
    if (vocabs.empty()) return invalid("give --vocab, --model or a manifest");
    problems.emplace_back();
  }
  GRPOJIT_RETURN_IF_ERROR(vary(problems, vocabs, set_size(&PrewarmProblem::vocab)));
  GRPOJIT_RETURN_IF_ERROR(vary(problems, hiddens, set_size(&PrewarmProblem::hidden)));
  GRPOJIT_RETURN_IF_ERROR(vary(problems, dtypes, set_dtype));
  GRPOJIT_RETURN_IF_ERROR(vary(problems, loss_types, set_loss_type));
  for (PrewarmProblem& problem : problems) {
    LogitTransform transform;
    GRPOJIT_RETURN_IF_ERROR(apply_settings(settings, problem.objective, transform));
    problem.bias |= bias;
    problem.softcap |= softcap || transform.logit_softcap.has_value();
  }
  GRPOJIT_RETURN_IF_ERROR(split_vocabularies(problems, tensor_parallel));
  return result;
}

}  // namespace grpojit::tools
