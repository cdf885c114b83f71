// An inference scorer. It captures one call in a CUDA graph, for as many tokens as it will ever
// score at once, and replays it for each request with a mask over the unused rows.

#include "gpu_support.h"

int main() {
  using example::check;
  using example::upload;
  using grpojit::DType;
  constexpr int64_t kSlots = 64;
  constexpr int64_t kHidden = 128;
  constexpr int64_t kVocab = 5000;

  const std::vector<float> hidden = example::waves(kSlots * kHidden);
  const std::vector<float> weight = example::waves(kVocab * kHidden);
  int64_t* token_ids = upload(std::vector<int64_t>(kSlots));
  uint8_t* mask = upload(std::vector<uint8_t>(kSlots));
  float* logprobs = upload(std::vector<float>(kSlots));
  const grpojit::LinearLogprobsArgs args{
      .head = {.hidden = {upload(hidden), DType::kFloat32, {kSlots, kHidden}},
               .weight = {upload(weight), DType::kFloat32, {kVocab, kHidden}}},
      .tokens = {.token_ids = {token_ids, DType::kInt64, {kSlots}},
                 .mask = {mask, DType::kBool, {kSlots}}},
      .logprobs = {logprobs, DType::kFloat32, {kSlots}}};

  // Planning compiles and tunes, so the capture holds only launches.
  grpojit::Runtime runtime;
  const grpojit::Result<grpojit::Plan> plan =
      runtime.plan(args, {.device = grpojit::Device::cuda()});
  check(plan.status());
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));
  cudaGraphExec_t replay = example::capture(*plan, args, stream);

  for (const int64_t tokens : {64, 3, 40}) {
    const std::vector<int64_t> ids(tokens, 7 * tokens);
    std::vector<float> scores(tokens);
    check(cudaMemcpyAsync(token_ids, ids.data(), tokens * sizeof(int64_t), cudaMemcpyHostToDevice,
                          stream));
    check(cudaMemsetAsync(mask, 0, kSlots, stream));
    check(cudaMemsetAsync(mask, 1, tokens, stream));
    check(cudaGraphLaunch(replay, stream));
    check(cudaMemcpyAsync(scores.data(), logprobs, tokens * sizeof(float), cudaMemcpyDeviceToHost,
                          stream));
    check(cudaStreamSynchronize(stream));
    const double expected =
        example::plain_logprob(&hidden[(tokens - 1) * kHidden], weight, kHidden, ids.back());
    std::printf("%2d tokens: the last has log-prob %.4f\n", static_cast<int>(tokens),
                scores.back());
    if (!(std::abs(scores.back() - expected) < 1e-3)) example::fail("that is not its log-prob");
  }
}
