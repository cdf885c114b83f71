#include "tools/bench/trials.h"

#include <algorithm>

#include "tools/bench/calls.h"

namespace grpojit::tools {
namespace {

constexpr Checks kNoGradient{.grad_input = false, .grad_weight = false};
constexpr Checks kNoWeightGradient{.grad_weight = false};

// PPO's clip, as a user would write it.
constexpr const char* kUserClip =
    "return -min(ratio * advantage, clamp(ratio, 1 - epsilon, 1 + epsilon) * advantage);";

Objective gspo() { return {.importance_sampling_level = ImportanceSamplingLevel::kSequence}; }
PlanOptions within(size_t mib) { return {.workspace_limit = mib << 20}; }

std::vector<Trial> logits_trials(int vocab) {
  const Floor copy = floor_of("copy", &Workload::copy_logits);
  const Prepare by_sequence = one_call([](const Workload& workload) {
    GrpoLossArgs args = workload.grpo_loss();
    args.objective = gspo();
    return args;
  });
  return {
      {"loss", one_call(&Workload::grpo_loss), copy, vocab % 8 == 0 ? 1.15 : 1.25},
      {"logprobs", one_call(&Workload::logprobs), copy, vocab >= 128256 ? 0.58 : 0, kNoGradient},
      {"gspo", by_sequence, copy, 1.65, kNoGradient}};
}

std::vector<Trial> loss_trials(double target, double portable_target, const Target& device) {
  std::vector<Trial> trials{{"loss", linear_loss(), products(3), target}};
  if (device.has_wgmma) {
    trials.push_back({"loss-portable", linear_loss(nullptr, {.route = Route::kPortable}),
                      products(3), portable_target});
  }
  return trials;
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
void add_token_temperatures(Workload& workload, LinearGrpoLossArgs& args) {
  Array ones(DType::kFloat32, {workload.shape().sequences, workload.shape().positions});
  for (int64_t i = 0; i < ones.size(); ++i) ones.set(i, 1);
  args.tokens.temperature = workload.stage().input("temperature", ones);
}

// The sampler agrees with the old policy, so that the true answers still hold.
void add_sampler_correction(Workload& /*workload*/, LinearGrpoLossArgs& args) {
  args.rollout.sampling_logprobs = args.rollout.old_logprobs;
  args.objective.sampler_correction = SamplerCorrection::kTruncate;
  args.objective.sampler_ratio_max = 2;
}

void sum_in_fp32(Workload& workload, LinearLogprobsArgs& /*forward*/,
                 LinearLogprobsBackwardArgs& backward) {
  backward.gradients.grad_weight = workload.stage().output(
      "main_grad", DType::kFloat32, {workload.shape().vocab, workload.shape().hidden});
}

// What other objectives and outputs add to the plain call.
std::vector<Trial> option_trials() {
  const Floor dapo{"dapo", linear_loss()};
  const Floor logprobs{"logprobs", forward_and_backward()};
  const auto loss = [](const Objective& objective) {
    return linear_loss([=](Workload& /*workload*/, auto& args) { args.objective = objective; });
  };
  const UserSurrogate clip{kUserClip, {{"epsilon", 0.2}}};
  return {{"gspo", loss(gspo()), dapo, 1.02, kNoGradient},
          {"cispo", loss({.loss_type = LossType::kCispo, .epsilon_high = 1.2}), dapo, 1.02,
           kNoGradient},
          {"user-surrogate", loss({.surrogate = clip}), dapo, 1.02, kNoGradient},
          {"entropy-bonus", loss({.entropy_coef = 0.01}), dapo, 1.06, kNoGradient},
          {"token-temperatures", linear_loss(add_token_temperatures), dapo, 1.01},
          {"sampler-correction", linear_loss(add_sampler_correction), dapo, 1.01},
          {"every-statistic", forward_and_backward(add_every_statistic), logprobs, 1.05},
          {"score-ids", forward_and_backward(add_score_ids), logprobs, 1.12, kNoGradient}};
}

std::vector<Trial> dense_trials(const WorkloadShape& shape, const Target& device) {
  std::vector<Trial> trials = loss_trials(1.03, 1.12, device);
  const auto add = [&](const std::vector<Trial>& more) {
    trials.insert(trials.end(), more.begin(), more.end());
  };
  add({{"logprobs+backward", forward_and_backward(), products(3), 1.03},
       {"loss-256MiB", linear_loss(nullptr, within(256)), products(3), 1.42},
       {"logprobs", one_call(&Workload::linear_logprobs), products(1), 1.07, kNoGradient}});
  for (const int few : {1, 16, 64}) {
    if (few > shape.tokens()) continue;
    const auto first = [=](Workload& all) { return part_of(all.linear_logprobs(), 0, few); };
    trials.push_back({concat("logprobs-", few),
                      one_call(first),
                      floor_of("weight read", &Workload::read_weight),
                      1.25,
                      {.grad_input = false, .grad_weight = false, .tokens = few}});
  }
  add(option_trials());
  add({{"frozen-384MiB", forward_and_backward(freeze, within(384)), products(2), 1.06,
        kNoWeightGradient},
       {"micro-batches", forward_and_backward(sum_in_fp32, {}, shape.sequences), products(3), 1.12,
        kNoWeightGradient}});
  // With a share s of the scores kept, the work is 4 - s products.
  constexpr size_t kLeastMiB = 16;  // For a shape that was made small.
  const size_t scores_mib = size_t{2} * shape.tokens() * shape.vocab >> 20;
  for (const int percent : {25, 50, 75}) {
    const PlanOptions limit = within(std::max(scores_mib * percent / 100, kLeastMiB));
    trials.push_back({concat("scores-", percent, "%"), forward_and_backward(nullptr, limit),
                      products(3), 1.06 * (4 - percent / 100.0) / 3});
  }
  if (device.has_wgmma) add(shared_gpu_trials(trials.front()));
  return trials;
}

absl::StatusOr<Prepared> products_in_bf16(Workload& workload, Engine& engine, jit::Device& device) {
  WorkloadShape shape = workload.shape();
  shape.input_dtype = shape.weight_dtype = DType::kBFloat16;
  GRPOJIT_ASSIGN_OR_RETURN(const std::shared_ptr<Workload> narrow,
                           Workload::create(shape, engine, device));
  return Prepared{[narrow] { return narrow->library_products(3, nullptr); }};
}

std::vector<Trial> fp32_trials() {
  const Floor floor{"3 in bf16", products_in_bf16};
  return {{"loss", linear_loss(), floor, 3.5},
          {"loss-1GiB", linear_loss(nullptr, within(1024)), floor}};
}

std::vector<Trial> replay_trials() {
  const VaryLoss over_support = [](Workload& /*workload*/, auto& args) {
    args.transform.entropy_over = EntropyOver::kSupport;
  };
  return {{"loss", linear_loss(nullptr, within(256)), products(3), 0.44},
          {"loss-support-entropy", linear_loss(over_support, within(256)), products(3), 0.10,
           Checks{.entropy_over = EntropyOver::kSupport}},
          {"loss-portable", linear_loss(nullptr, {.route = Route::kPortable}), products(3)}};
}

std::vector<Trial> long_trials() {
  const VaryLoss take_a_tenth = [](Workload& workload, auto& args) {
    args = part_of(args, 0, workload.shape().sequences / 10);
  };
  return {{"loss", linear_loss(), {"a tenth", linear_loss(take_a_tenth)}, 10.5}};
}

}  // namespace

std::vector<Suite> standard_suites(const WorkloadShape& sizes, const Target& target) {
  using Kind = WorkloadShape::Kind;
  constexpr DType kFloat = DType::kFloat32;
  const auto sized = [&](WorkloadShape shape) {
    if (sizes.positions > 0) shape.positions = sizes.positions;
    if (sizes.hidden > 0 && shape.hidden > 0) shape.hidden = sizes.hidden;
    if (sizes.vocab > 0) shape.vocab = sizes.vocab;
    return shape;
  };
  std::vector<Suite> suites;
  const auto add = [&](const WorkloadShape& shape, std::vector<Trial> trials) {
    suites.push_back({sized(shape), std::move(trials)});
  };
  for (const int vocab : {32000, 50257, 128256, 151936, 262144})
    add({concat("logits-", vocab), 8, 1024, 0, vocab}, logits_trials(vocab));
  const WorkloadShape dense{"dense", 8, 1024, 4096, 128256};
  add(dense, dense_trials(sized(dense), target));
  add({"fp32-head", 8, 1024, 4096, 128256, Kind::kPeaked, kFloat, kFloat}, fp32_trials());
  add({"fp32-weight", 8, 1024, 4096, 128256, Kind::kPeaked, kFloat}, fp32_trials());
  add({"small-head", 8, 2048, 1536, 151936}, loss_trials(1.08, 1.30, target));
  add({"rollout", 8, 1024, 4096, 128256, Kind::kRollout}, loss_trials(0.5, 0, target));
  add({"replay", 8, 1024, 4096, 128256, Kind::kReplay}, replay_trials());
  add({"flat", 8, 1024, 4096, 49152, Kind::kFlat}, flat_trials());
  add({"twice-dense", 16, 1024, 4096, 128256},
      {{"loss-256MiB", linear_loss(nullptr, within(256)), products(3)}});
  add({"long", 80, 1024, 4096, 128256}, long_trials());
  const auto teacher = [&](int width) { return sizes.hidden > 0 ? sizes.hidden : width; };
  add({"distill", 8, 1024, 2048, 151936}, distillation_trials(teacher(5120)));
  add({"distill-equal", 8, 1024, 4096, 151936}, distillation_trials(teacher(4096)));
  for (const int tokens : {1, 16, 64, 256})
    add({concat("sample-", tokens), 1, tokens, 4096, 128256}, sampler_trials(tokens));
  return suites;
}

}  // namespace grpojit::tools
