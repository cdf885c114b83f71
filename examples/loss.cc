// A loss and its gradients from host code: first in one call, then through an explicit plan. On a
// GPU, the pointers are device memory, and the call takes `Device::cuda()` and a stream.

#include <grpojit/grpojit.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <vector>

namespace {

using grpojit::DType;

constexpr int64_t kSequences = 2;
constexpr int64_t kPositions = 3;
constexpr int64_t kHidden = 8;
constexpr int64_t kVocab = 50;

std::vector<float> waves(int64_t count) {
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = std::sin(static_cast<float>(i * i));
  return values;
}

int fail(const grpojit::Status& status) {
  std::fprintf(stderr, "%s\n", status.message().c_str());
  return EXIT_FAILURE;
}

}  // namespace

int main() {
  const std::vector<float> hidden = waves(kSequences * kPositions * kHidden);
  const std::vector<float> weight = waves(kVocab * kHidden);
  const std::vector<int64_t> token_ids{4, 9, 1, 33, 7, -100};
  const std::vector<uint8_t> mask{1, 1, 1, 1, 1, 0};
  const std::vector<float> advantages{1, -1};
  std::vector<float> grad_weight(weight.size());
  float loss = 0;

  const grpojit::LinearGrpoLossArgs args{
      .head = {.hidden = {hidden.data(), DType::kFloat32, {kSequences, kPositions, kHidden}},
               .weight = {weight.data(), DType::kFloat32, {kVocab, kHidden}}},
      .tokens = {.token_ids = {token_ids.data(), DType::kInt64, {kSequences, kPositions}},
                 .mask = {mask.data(), DType::kBool, {kSequences, kPositions}}},
      .rollout = {.advantages = {advantages.data(), DType::kFloat32, {kSequences}}},
      .objective = {.epsilon_high = 0.28},
      .outputs = {.loss = {&loss, DType::kFloat32, {}}},
      .gradients = {.grad_weight = {grad_weight.data(), DType::kFloat32, {kVocab, kHidden}}}};

  grpojit::Runtime runtime;
  const grpojit::PlanOptions options{.device = grpojit::Device::cpu()};
  if (const grpojit::Status status = runtime.linear_grpo_loss(args, options); !status.ok())
    return fail(status);
  std::printf("one call: loss %.4f\n", loss);

  const grpojit::Result<grpojit::Plan> plan = runtime.plan(args, options);
  if (!plan.ok()) return fail(plan.status());
  const size_t bytes = plan->workspace_bytes();
  const std::unique_ptr<void, void (*)(void*)> workspace(
      std::aligned_alloc(grpojit::kBufferAlignment, bytes), std::free);
  loss = 0;
  if (const grpojit::Status status = plan->run(args, {.workspace = {workspace.get(), bytes}});
      !status.ok())
    return fail(status);
  std::printf("planned: loss %.4f, by the %s\n", loss, plan->explain().c_str());
}
