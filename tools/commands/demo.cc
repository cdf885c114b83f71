// GRPO on a task small enough to watch: given a letter, write the letters that follow it. The
// policy is a frozen random embedding of the previous letter and a trained head. It is sampled
// with min-p, and trained over the same ids that the sampler could draw.

#include <absl/strings/str_format.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "lib/runtime/engine.h"
#include "tools/case/stage.h"
#include "tools/commands/commands.h"

namespace grpojit::tools {
namespace {

constexpr int64_t kLetters = 26;
constexpr int64_t kHidden = 64;
constexpr int64_t kLength = 6;
constexpr int64_t kGroupSize = 8;
constexpr int64_t kSequences = kLetters * kGroupSize;
// The second step on a rollout is off-policy, so the clip has work to do.
constexpr int kStepsPerRollout = 2;
constexpr double kLearningRate = 12;
constexpr double kMinP = 0.01;

struct Completions {
  Array hidden{DType::kFloat32, {kSequences, kLength, kHidden}};
  Array token_ids{DType::kInt32, {kSequences, kLength}};
  Array logprobs{DType::kFloat32, {kSequences, kLength}};
  Array support_ids{DType::kInt32, {kSequences, kLength, kLetters}};
  Array rewards{DType::kFloat32, {kSequences}};
  double mean_reward = 0;
  std::string example;
};

// `all` is [B, T, ...], and `part` is [B, ...].
void set_position(Array& all, int64_t position, const Array& part) {
  const size_t bytes = part.bytes.size() / kSequences;
  for (size_t sequence = 0; sequence < kSequences; ++sequence)
    all.bytes.replace((sequence * kLength + position) * bytes, bytes, part.bytes, sequence * bytes,
                      bytes);
}

class Policy {
 public:
  explicit Policy(unsigned seed) : random_(seed) {
    std::normal_distribution<double> normal(0, 1 / std::sqrt(double{kHidden}));
    for (int64_t i = 0; i < embedding_.size(); ++i) embedding_.set(i, normal(random_));
  }

  const Array& weight() const { return weight_; }

  void descend(const Array& gradient) {
    for (int64_t i = 0; i < weight_.size(); ++i)
      weight_.set(i, weight_.get(i) - kLearningRate * gradient.get(i));
  }

  // One group for each first letter. A completion earns a share for each letter that follows on.
  absl::StatusOr<Completions> sample(Runtime& runtime, Device device, Stage& stage) {
    Completions batch;
    Array letters(DType::kInt32, {kSequences});
    for (int64_t sequence = 0; sequence < kSequences; ++sequence)
      letters.set(sequence, static_cast<int>(sequence / kGroupSize));
    for (int64_t position = 0; position < kLength; ++position) {
      Array hidden(DType::kFloat32, {kSequences, kHidden});
      for (int64_t i = 0; i < hidden.size(); ++i)
        hidden.set(i,
                   embedding_.get(std::lround(letters.get(i / kHidden)) * kHidden + i % kHidden));
      GRPOJIT_ASSIGN_OR_RETURN(const Arrays drawn, draw(hidden, runtime, device, stage));
      const Array& next = drawn.at("token_ids");
      set_position(batch.hidden, position, hidden);
      set_position(batch.token_ids, position, next);
      set_position(batch.logprobs, position, drawn.at("logprobs"));
      set_position(batch.support_ids, position, drawn.at("support_ids"));
      for (int64_t sequence = 0; sequence < kSequences; ++sequence) {
        if (next.get(sequence) != std::fmod(letters.get(sequence) + 1, kLetters)) continue;
        batch.rewards.set(sequence, batch.rewards.get(sequence) + 1.0 / kLength);
        batch.mean_reward += 1.0 / kLength / kSequences;
      }
      batch.example += static_cast<char>('a' + next.get(0));
      letters = next;
    }
    return batch;
  }

 private:
  absl::StatusOr<Arrays> draw(const Array& hidden, Runtime& runtime, Device device, Stage& stage) {
    Array seeds(DType::kInt64, {kSequences});
    for (int64_t i = 0; i < kSequences; ++i) seeds.set(i, static_cast<double>(random_()));
    const LinearSampleArgs args{
        .head = {.hidden = stage.input("hidden", hidden), .weight = stage.input("weight", weight_)},
        .sampling = {.seeds = stage.input("seeds", seeds), .min_p = kMinP},
        .outputs = {
            .token_ids = stage.output("token_ids", DType::kInt32, {kSequences}),
            .logprobs = stage.output("logprobs", DType::kFloat32, {kSequences}),
            .support_ids = stage.output("support_ids", DType::kInt32, {kSequences, kLetters})}};
    GRPOJIT_RETURN_IF_ERROR(stage.status());
    GRPOJIT_RETURN_IF_ERROR(from_public(runtime.linear_sample(args, {device})));
    return stage.download();
  }

  std::mt19937 random_;
  Array embedding_{DType::kFloat32, {kLetters, kHidden}};
  Array weight_{DType::kFloat32, {kLetters, kHidden}};
};

// Returns the last step's results.
absl::StatusOr<Arrays> learn_from(const Completions& batch, Policy& policy, Runtime& runtime,
                                  Device device, Stage& stage) {
  const Tensor advantages = stage.output("advantages", DType::kFloat32, {kSequences});
  GRPOJIT_RETURN_IF_ERROR(
      from_public(runtime.group_advantages({.rewards = stage.input("rewards", batch.rewards),
                                            .group_size = kGroupSize,
                                            .advantages = advantages},
                                           {device})));

  const auto number = [&](const char* name) { return stage.output(name, DType::kFloat32, {}); };
  LinearGrpoLossArgs args{.head = {.hidden = stage.input("hidden", batch.hidden)},
                          .tokens = {.token_ids = stage.input("token_ids", batch.token_ids),
                                     .support_ids = stage.input("support_ids", batch.support_ids)},
                          .rollout = {.advantages = advantages,
                                      .old_logprobs = stage.input("old_logprobs", batch.logprobs)},
                          .outputs = {.loss = number("loss"),
                                      .mean_entropy = number("mean_entropy"),
                                      .clip_ratio = number("clip_ratio")},
                          .gradients = {.grad_weight = stage.output("grad_weight", DType::kFloat32,
                                                                    {kLetters, kHidden})}};
  Arrays results;
  for (int step = 0; step < kStepsPerRollout; ++step) {
    args.head.weight = stage.input("weight", policy.weight());
    GRPOJIT_RETURN_IF_ERROR(stage.status());
    GRPOJIT_RETURN_IF_ERROR(from_public(runtime.linear_grpo_loss(args, {device})));
    GRPOJIT_ASSIGN_OR_RETURN(results, stage.download());
    policy.descend(results.at("grad_weight"));
  }
  return results;
}

}  // namespace

absl::Status demo_command(const DemoOptions& options) {
  GRPOJIT_ASSIGN_OR_RETURN(const Device chosen, options.parse_device());
  GRPOJIT_ASSIGN_OR_RETURN(jit::Device * device, open_device(chosen));
  Runtime runtime(
      {.cache_dir = options.cache_dir, .log = [](LogLevel level, std::string_view message) {
         absl::PrintF("  [%s%s]\n", level == LogLevel::kWarning ? "warning: " : "",
                      std::string(message));
       }});
  absl::PrintF("GRPO on %s: learn to continue the alphabet, from %d groups of %d completions.\n",
               device->info().model, kLetters, kGroupSize);
  Policy policy(options.seed);
  Stage sampler_stage(*device);
  Stage stage(*device);
  double first_reward = 0;
  double reward = 0;
  for (int step = 0; step < options.steps; ++step) {
    GRPOJIT_ASSIGN_OR_RETURN(const Completions batch,
                             policy.sample(runtime, chosen, sampler_stage));
    GRPOJIT_ASSIGN_OR_RETURN(const Arrays results,
                             learn_from(batch, policy, runtime, chosen, stage));
    reward = batch.mean_reward;
    if (step == 0) first_reward = reward;
    if (step % std::max(options.steps / 12, 1) != 0 && step + 1 != options.steps) continue;
    absl::PrintF("step %3d  reward %.3f %-20s entropy %.2f  clipped %4.1f%%  a -> %s\n", step,
                 reward, std::string(std::lround(reward * 20), '#'),
                 results.at("mean_entropy").get(0), 100 * results.at("clip_ratio").get(0),
                 batch.example);
  }
  const Counters counters = runtime.counters();
  absl::PrintF("The mean reward went from %.3f to %.3f.\nkernels: %d compiled, %d from the cache\n",
               first_reward, reward, counters.compiles, counters.disk_hits);
  return absl::OkStatus();
}

}  // namespace grpojit::tools
