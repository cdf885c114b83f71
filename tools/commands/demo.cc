// GRPO on a task small enough to watch: given a letter, write the letters that follow it. The
// policy is a frozen random embedding of the previous letter and a trained head.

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

struct Completions {
  Array hidden{DType::kFloat32, {kSequences, kLength, kHidden}};
  Array token_ids{DType::kInt32, {kSequences, kLength}};
  Array logprobs{DType::kFloat32, {kSequences, kLength}};
  Array rewards{DType::kFloat32, {kSequences}};
  double mean_reward = 0;
  std::string example;
};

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
  Completions sample() {
    Completions batch;
    for (int64_t sequence = 0; sequence < kSequences; ++sequence) {
      int64_t previous = sequence / kGroupSize;
      double reward = 0;
      for (int64_t token = sequence * kLength; token < (sequence + 1) * kLength; ++token) {
        for (int64_t i = 0; i < kHidden; ++i)
          batch.hidden.set(token * kHidden + i, embedding_.get(previous * kHidden + i));
        std::discrete_distribution<int64_t> next = distribution_after(previous);
        const int64_t letter = next(random_);
        batch.token_ids.set(token, static_cast<double>(letter));
        batch.logprobs.set(token, std::log(next.probabilities()[letter]));
        if (letter == (previous + 1) % kLetters) reward += 1.0 / kLength;
        if (sequence == 0) batch.example += static_cast<char>('a' + letter);
        previous = letter;
      }
      batch.rewards.set(sequence, reward);
      batch.mean_reward += reward / kSequences;
    }
    return batch;
  }

 private:
  std::discrete_distribution<int64_t> distribution_after(int64_t letter) const {
    std::vector<double> odds(kLetters);
    for (int64_t next = 0; next < kLetters; ++next) {
      double logit = 0;
      for (int64_t i = 0; i < kHidden; ++i)
        logit += embedding_.get(letter * kHidden + i) * weight_.get(next * kHidden + i);
      odds[next] = std::exp(logit);
    }
    return {odds.begin(), odds.end()};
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
                          .tokens = {.token_ids = stage.input("token_ids", batch.token_ids)},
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
  Stage stage(*device);
  double first_reward = 0;
  double reward = 0;
  for (int step = 0; step < options.steps; ++step) {
    const Completions batch = policy.sample();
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
