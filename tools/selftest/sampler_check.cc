#include "tools/case/compare.h"
#include "tools/reference/random_case.h"
#include "tools/reference/reference.h"
#include "tools/selftest/checks.h"

namespace grpojit::tools {
namespace {

constexpr int64_t kSampledSequences = 4;
constexpr int64_t kSampledPositions = 35;

// With a `top_k` above 0, it also gives the support.
absl::StatusOr<Arrays> draw_from(const Case& source, int top_k, Route route, Rig& rig) {
  const std::vector<int64_t> rows{kSampledSequences, kSampledPositions};
  Array seeds(DType::kInt64, rows);
  for (int i = 0; i < seeds.size(); ++i) seeds.set(i, i);
  Stage stage = rig.new_stage();
  const auto input = [&](const char* name) { return stage.input(name, source.inputs.at(name)); };
  const Sampling sampling{.seeds = stage.input("seeds", seeds), .top_k = top_k};
  Samples outputs{.token_ids = stage.output("token_ids", DType::kInt32, rows),
                  .logprobs = stage.output("logprobs", DType::kFloat32, rows)};
  if (top_k > 0)
    outputs.support_ids = stage.output("support_ids", DType::kInt32, {rows[0], rows[1], top_k});
  const Tensor status = stage.output("status", DType::kInt64, {});
  const auto run = [&](ArgsRef args) {
    return plan_and_run(rig.engine, args, {.route = route}, stage).status();
  };
  GRPOJIT_RETURN_IF_ERROR(
      source.is_linear()
          ? run(LinearSampleArgs{{input("hidden"), input("weight"), input("bias")},
                                 sampling,
                                 source.transform,
                                 outputs,
                                 status})
          : run(SampleArgs{input("logits"), sampling, source.transform, outputs, status}));
  return collect_results(stage);
}

}  // namespace

absl::Status check_sampler(Route route, Rig& rig) {
  const bool linear = route != Route::kDirect;
  Case source = reference::random_case({.sequences = kSampledSequences,
                                        .positions = kSampledPositions,
                                        .hidden = linear ? 264 : 0,
                                        .vocab = 811,
                                        .dtype = DType::kBFloat16,
                                        .bias = linear,
                                        .masked = 0,
                                        .transform = {.temperature = 0.8, .logit_softcap = 30}},
                                       1);
  source.inputs.erase("mask");
  for (const int top_k : {0, 20}) {
    GRPOJIT_ASSIGN_OR_RETURN(Arrays drawn, draw_from(source, top_k, route, rig));
    const Arrays sampled{{"logprobs", drawn.extract("logprobs").mapped()}};
    for (const auto& [name, ids] : drawn) source.inputs[name] = ids;
    const Arrays expected{{"logprobs", reference::logprobs(source).at("logprobs")}};
    GRPOJIT_RETURN_IF_ERROR(check_close(sampled, expected, DType::kBFloat16));
    // The matrix library's bits may depend on more than its operands.
    if (route == Route::kPortable && top_k == 0) continue;
    GRPOJIT_ASSIGN_OR_RETURN(
        const CaseRun replay,
        run_case_logprobs(rig.engine, source, {.route = top_k > 0 ? Route::kAuto : route},
                          rig.stage));
    if (replay.results.at("logprobs") != sampled.at("logprobs"))
      return absl::AbortedError(concat("with top_k ", top_k, ", the replay has other bits"));
  }
  return absl::OkStatus();
}

}  // namespace grpojit::tools
