#include "tools/bench/trials.h"

#include <algorithm>
#include <iterator>

#include "tools/bench/calls.h"
#include "tools/bench/fp32_trials.h"
#include "tools/bench/sampler_trials.h"
#include "tools/bench/shared_gpu_trials.h"
#include "tools/bench/tolerance_trials.h"

namespace grpojit::tools {
namespace {

constexpr int kLongBatch = 10;

// PPO's clip, as a user would write it.
constexpr const char* kUserClip =
    "return -min(ratio * advantage, clamp(ratio, 1 - epsilon, 1 + epsilon) * advantage);";

Objective gspo() { return {.importance_sampling_level = ImportanceSamplingLevel::kSequence}; }

std::vector<Trial> logits_trials(const WorkloadShape& shape) {
  const Prepare copy = floor_of([](Workload& workload) { return workload.copy_logits(); });
  const auto loss = [](const Objective& objective) {
    return one_call([=](const Workload& workload) {
      GrpoLossArgs args = workload.grpo_loss();
      args.objective = objective;
      return args;
    });
  };
  const Prepare logprobs = one_call([](const Workload& workload) { return workload.logprobs(); });
  const int tokens = shape.tokens();
  return {{"loss", loss({}), "copy", copy, shape.vocab % 8 == 0 ? 1.15 : 1.25, tokens, true},
          {"logprobs", logprobs, "copy", copy, shape.vocab >= 128256 ? 0.58 : 0, tokens},
          {"gspo", loss(gspo()), "copy", copy, 1.65, tokens}};
}

void add_every_statistic(Workload& workload, LinearLogprobsArgs& forward,
                         LinearLogprobsBackwardArgs& /*backward*/) {
  const auto output = [&](const char* name, DType dtype) {
    return workload.stage().output(name, dtype, {workload.shape().tokens()});
  };
  forward.stats = {.log_sum_sq_probs = output("log_sum_sq_probs", DType::kFloat32),
                   .mean_logits = output("mean_logits", DType::kFloat32),
                   .is_top1 = output("is_top1", DType::kBool)};
}

void add_score_ids(Workload& workload, LinearLogprobsArgs& forward,
                   LinearLogprobsBackwardArgs& backward) {
  constexpr int64_t kScored = 8;
  constexpr int64_t kLargePrime = 1000003;
  const WorkloadShape& shape = workload.shape();
  Array ids(DType::kInt64, {shape.tokens(), kScored});
  Array upstream(DType::kFloat32, ids.shape);
  for (int64_t i = 0; i < ids.size(); ++i) {
    ids.set(i, static_cast<double>(i * kLargePrime % shape.vocab));
    upstream.set(i, -1.0 / static_cast<double>(ids.size()));
  }
  Stage& stage = workload.stage();
  forward.scored.score_ids = backward.scored.score_ids = stage.input("score_ids", ids);
  forward.stats.score_logprobs = stage.output("score_logprobs", DType::kFloat32, ids.shape);
  backward.upstream.grad_score_logprobs = stage.input("grad_score_logprobs", upstream);
}

// Each is 1, so that the true answers still hold.
LinearGrpoLossArgs with_token_temperatures(Workload& workload) {
  Array ones(DType::kFloat32, {workload.shape().sequences, workload.shape().positions});
  for (int64_t i = 0; i < ones.size(); ++i) ones.set(i, 1);
  LinearGrpoLossArgs args = workload.linear_grpo_loss();
  args.tokens.temperature = workload.stage().input("temperature", ones);
  return args;
}

// The sampler agrees with the old policy, so that the true answers still hold.
LinearGrpoLossArgs with_sampler_correction(const Workload& workload) {
  LinearGrpoLossArgs args = workload.linear_grpo_loss();
  args.rollout.sampling_logprobs = args.rollout.old_logprobs;
  args.objective.sampler_correction = SamplerCorrection::kTruncate;
  args.objective.sampler_ratio_max = 2;
  return args;
}

PlanOptions within(size_t mib) { return {.workspace_limit = mib << 20}; }

// How trainers really call the head.
void add_trainer_trials(const WorkloadShape& shape, std::vector<Trial>& trials) {
  const int tokens = shape.tokens();
  const Vary freeze = [](Workload& /*workload*/, auto& forward, auto& backward) {
    forward.head.frozen = true;
    backward.gradients.grad_weight = {};
  };
  const Vary sum_in_fp32 = [](Workload& workload, auto& /*forward*/, auto& backward) {
    backward.gradients.grad_weight = workload.stage().output(
        "main_grad", DType::kFloat32, {workload.shape().vocab, workload.shape().hidden});
  };
  const Prepare three = products(3, tokens);
  const auto add = [&](Trial trial) {
    trial.tokens = tokens;
    trial.has_true_gradients = true;
    trials.push_back(std::move(trial));
  };
  add({.name = "frozen-384MiB",
       .prepare = forward_and_backward(freeze, within(384)),
       .floor_name = "2 products",
       .floor = products(2, tokens),
       .target = 1.06,
       .writes_grad_weight = false});
  add({.name = "micro-batches",
       .prepare = forward_and_backward(sum_in_fp32, {}, shape.sequences),
       .floor_name = "3 products",
       .floor = three,
       .target = 1.12,
       .writes_grad_weight = false});
  // With a share s of the scores kept, the work is 4 - s products.
  constexpr size_t kLeastMiB = 16;  // For a shape that was made small.
  const size_t scores_mib = size_t{2} * tokens * shape.vocab >> 20;
  for (const int percent : {25, 50, 75}) {
    add({concat("scores-", percent, "%"),
         forward_and_backward(nullptr, within(std::max(scores_mib * percent / 100, kLeastMiB))),
         "3 products", three, 1.06 * (4 - percent / 100.0) / 3});
  }
}

std::vector<Trial> replay_trials(int tokens) {
  const auto loss = [](EntropyOver over, Route route) {
    return one_call(
        [=](const Workload& workload) {
          LinearGrpoLossArgs args = workload.linear_grpo_loss();
          args.transform.entropy_over = over;
          return args;
        },
        {.workspace_limit = route == Route::kAuto ? std::optional(size_t{256} << 20) : std::nullopt,
         .route = route});
  };
  const Prepare three = products(3, tokens);
  return {{"loss", loss(EntropyOver::kVocabulary, Route::kAuto), "3 products", three, 0.44, tokens,
           true},
          {"loss-support-entropy", loss(EntropyOver::kSupport, Route::kAuto), "3 products", three,
           0.10, tokens, true, EntropyOver::kSupport},
          {"loss-portable", loss(EntropyOver::kVocabulary, Route::kPortable), "3 products", three,
           0, tokens, true}};
}

void add_dense_trials(int tokens, std::vector<Trial>& trials) {
  const Prepare three = products(3, tokens);
  trials.push_back(
      {"logprobs+backward", forward_and_backward(), "3 products", three, 1.03, tokens, true});
  trials.push_back(
      {"loss-256MiB", linear_loss({}, within(256)), "3 products", three, 1.42, tokens, true});
  trials.push_back(
      {"logprobs", linear_forward(tokens), "1 product", products(1, tokens), 1.07, tokens});
  for (const int few : {1, 16, 64}) {
    if (few > tokens) continue;
    trials.push_back({concat("logprobs-", few), linear_forward(few), "weight read",
                      floor_of([](Workload& workload) { return workload.read_weight(); }), 1.25,
                      few});
  }
  const auto against_dapo = [&](const char* name, const Objective& objective, double target) {
    trials.push_back({name, linear_loss(objective), "dapo", linear_loss(), target, tokens});
  };
  against_dapo("gspo", gspo(), 1.02);
  against_dapo("cispo", {.loss_type = LossType::kCispo, .epsilon_high = 1.2}, 1.02);
  against_dapo("user-surrogate", {.surrogate = UserSurrogate{kUserClip, {{"epsilon", 0.2}}}}, 1.02);
  against_dapo("entropy-bonus", {.entropy_coef = 0.01}, 1.06);
  trials.push_back({"token-temperatures", one_call(with_token_temperatures), "dapo", linear_loss(),
                    1.01, tokens, true});
  trials.push_back({"sampler-correction", one_call(with_sampler_correction), "dapo", linear_loss(),
                    1.01, tokens, true});
  trials.push_back({"every-statistic", forward_and_backward(add_every_statistic), "logprobs",
                    forward_and_backward(), 1.05, tokens, true});
  trials.push_back({"score-ids", forward_and_backward(add_score_ids), "logprobs",
                    forward_and_backward(), 1.12, tokens});
}

Prepare loss_of_a_tenth() {
  return one_call([](const Workload& workload) {
    LinearGrpoLossArgs args = workload.linear_grpo_loss();
    const auto shorten = [](auto&... tensors) {
      ((tensors.shape[0] = std::max<int64_t>(tensors.shape[0] / kLongBatch, 1)), ...);
    };
    shorten(args.head.hidden, args.tokens.token_ids, args.tokens.mask, args.rollout.advantages,
            args.rollout.old_logprobs, args.outputs.logprobs, args.outputs.entropy,
            args.gradients.grad_hidden);
    return args;
  });
}

}  // namespace

std::vector<WorkloadShape> standard_workloads() {
  std::vector<WorkloadShape> shapes;
  for (const int vocab : {32000, 50257, 128256, 151936, 262144})
    shapes.push_back({concat("logits-", vocab), 8, 1024, 0, vocab});
  shapes.push_back({"dense", 8, 1024, 4096, 128256});
  for (const WorkloadShape& shape : fp32_workloads(shapes.back())) shapes.push_back(shape);
  shapes.push_back({"small-head", 8, 2048, 1536, 151936});
  shapes.push_back({"rollout", 8, 1024, 4096, 128256, true});
  shapes.push_back({.name = "replay",
                    .sequences = 8,
                    .positions = 1024,
                    .hidden = 4096,
                    .vocab = 128256,
                    .replay = true});
  shapes.push_back(flat_workload());
  shapes.push_back({"twice-dense", 16, 1024, 4096, 128256});
  shapes.push_back({"long", 8 * kLongBatch, 1024, 4096, 128256});
  for (const int tokens : {1, 16, 64, 256})
    shapes.push_back({concat("sample-", tokens), 1, tokens, 4096, 128256});
  return shapes;
}

std::vector<Trial> trials_for(const WorkloadShape& shape, const Target& target) {
  if (shape.hidden == 0) return logits_trials(shape);
  const int tokens = shape.tokens();
  if (shape.weight_dtype == DType::kFloat32) {
    return {{"loss", linear_loss(), "3 in bf16", bf16_floor, 3.5, tokens, true},
            {"loss-1GiB", linear_loss({}, within(1024)), "3 in bf16", bf16_floor, 0, tokens, true}};
  }
  if (shape.name.starts_with("sample-")) return sampler_trials(tokens);
  if (shape.recorded != nullptr || shape.flat) return tolerance_trials(shape);
  if (shape.replay) return replay_trials(tokens);
  if (shape.name == "long")
    return {{"loss", linear_loss(), "a tenth", loss_of_a_tenth(), 10.5, tokens, true}};
  if (shape.name == "twice-dense") {
    return {{"loss-256MiB", linear_loss({}, within(256)), "3 products", products(3, tokens), 0,
             tokens, true}};
  }
  const bool dense = shape.name == "dense";
  const Prepare three = products(3, tokens);
  std::vector<Trial> trials{{"loss", linear_loss(), "3 products", three,
                             shape.rollout ? 0.5 : (dense ? 1.03 : 1.08), tokens, true}};
  if (target.has_wgmma) {
    trials.push_back({"loss-portable", linear_loss({}, {.route = Route::kPortable}), "3 products",
                      three, shape.rollout ? 0 : (dense ? 1.12 : 1.30), tokens, true});
  }
  if (dense) add_dense_trials(tokens, trials);
  if (dense) add_trainer_trials(shape, trials);
  if (dense && target.has_wgmma)
    std::ranges::move(shared_gpu_trials(trials.front()), std::back_inserter(trials));
  return trials;
}

}  // namespace grpojit::tools
