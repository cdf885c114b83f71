// A small training engine, on the CPU. Its policy is one softmax for each prompt, and it is
// rewarded for answering prompt p with token p. Each step samples groups, turns their rewards into
// advantages, and adds up the gradients of two micro-batches.

#include <grpojit/grpojit.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

namespace train {

using grpojit::DType;

constexpr int64_t kPrompts = 8;
constexpr int64_t kVocab = 16;
constexpr int64_t kGroup = 16;
constexpr int64_t kAnswers = kPrompts * kGroup;
constexpr int64_t kMicroBatch = kAnswers / 2;

void check(const grpojit::Status& status) {
  if (status.ok()) return;
  std::fprintf(stderr, "%s\n", status.message().c_str());
  std::exit(EXIT_FAILURE);
}

class Engine {
 public:
  Engine() {
    // A prompt's hidden state is one-hot, so its logits are a column of the weight.
    for (int64_t answer = 0; answer < kAnswers; ++answer)
      hidden_[answer * kPrompts + answer / kGroup] = 1;
  }

  // Returns the mean reward.
  float step() {
    sample();
    check(
        runtime_.group_advantages({.rewards = {rewards_.data(), DType::kFloat32, {kAnswers}},
                                   .group_size = kGroup,
                                   .advantages = {advantages_.data(), DType::kFloat32, {kAnswers}}},
                                  {}));
    std::vector<float> gradient(weight_.size());
    for (int64_t first = 0; first < kAnswers; first += kMicroBatch) add_gradient(first, gradient);
    constexpr float kLearningRate = 8;
    for (size_t i = 0; i < weight_.size(); ++i) weight_[i] -= kLearningRate * gradient[i];
    return std::reduce(rewards_.begin(), rewards_.end()) / kAnswers;
  }

 private:
  void sample() {
    for (int64_t answer = 0; answer < kAnswers; ++answer) {
      const int64_t prompt = answer / kGroup;
      std::vector<float> odds(kVocab);
      for (int64_t id = 0; id < kVocab; ++id) odds[id] = std::exp(weight_[id * kPrompts + prompt]);
      token_ids_[answer] = std::discrete_distribution<int64_t>(odds.begin(), odds.end())(random_);
      rewards_[answer] = token_ids_[answer] == prompt ? 1 : 0;
    }
  }

  void add_gradient(int64_t first, std::vector<float>& gradient) {
    check(runtime_.linear_grpo_loss(
        {.head =
             {.hidden = {&hidden_[first * kPrompts], DType::kFloat32, {kMicroBatch, 1, kPrompts}},
              .weight = {weight_.data(), DType::kFloat32, {kVocab, kPrompts}}},
         .tokens = {.token_ids = {&token_ids_[first], DType::kInt64, {kMicroBatch, 1}}},
         .rollout = {.advantages = {&advantages_[first], DType::kFloat32, {kMicroBatch}}},
         // With the whole batch's count, the micro-batches add up to its gradient.
         .objective = {.num_items_in_batch = double{kAnswers}},
         .gradients = {.grad_weight = {gradient.data(), DType::kFloat32, {kVocab, kPrompts}},
                       .accumulate = true}},
        {}));
  }

  grpojit::Runtime runtime_;
  std::mt19937 random_{1};
  std::vector<float> weight_ = std::vector<float>(kVocab * kPrompts);
  std::vector<float> hidden_ = std::vector<float>(kAnswers * kPrompts);
  std::vector<int64_t> token_ids_ = std::vector<int64_t>(kAnswers);
  std::vector<float> rewards_ = std::vector<float>(kAnswers);
  std::vector<float> advantages_ = std::vector<float>(kAnswers);
};

}  // namespace train

int main() {
  train::Engine engine;
  for (int step = 0; step <= 40; ++step) {
    const float reward = engine.step();
    if (step % 10 == 0) std::printf("step %2d: reward %.2f\n", step, reward);
  }
}
