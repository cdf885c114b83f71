// A decode loop in a CUDA graph. One captured call serves requests with different settings, and
// the trainer's call then gives back each log-prob to the bit.

#include "gpu_support.h"

int main() {
  using example::check;
  using example::upload;
  using grpojit::DType;
  constexpr int64_t kRequests = 3;
  constexpr int64_t kHidden = 128;
  constexpr int64_t kVocab = 5000;
  constexpr int64_t kMaxSupport = 64;
  constexpr size_t kRowBytes = kHidden * sizeof(float);

  float* weight = upload(example::waves(kVocab * kHidden));
  float* hidden = upload(std::vector<float>(kRequests * kHidden));
  int64_t* position = upload(std::vector<int64_t>(1));
  const auto by_request = [](auto* data, DType dtype) {
    return grpojit::Tensor(data, dtype, {kRequests});
  };
  const grpojit::LinearSampleArgs args{
      .head = {.hidden = {hidden, DType::kFloat32, {kRequests, kHidden}},
               .weight = {weight, DType::kFloat32, {kVocab, kHidden}}},
      // What is in a tensor can change between replays. A number is part of the graph.
      .sampling = {.seeds = by_request(upload<int64_t>({1, 2, 3}), DType::kInt64),
                   .positions = {position, DType::kInt64, {kRequests}, {0}},
                   .temperature = by_request(upload<float>({2, 4, 8}), DType::kFloat32),
                   .top_k = kMaxSupport,
                   .top_p = by_request(upload<float>({0.9F, 0.95F, 1}), DType::kFloat32)},
      .outputs = {.token_ids = by_request(upload(std::vector<int64_t>(kRequests)), DType::kInt64),
                  .logprobs = by_request(upload(std::vector<float>(kRequests)), DType::kFloat32),
                  .support_ids = {upload(std::vector<int32_t>(kRequests * kMaxSupport)),
                                  DType::kInt32,
                                  {kRequests, kMaxSupport}}}};
  const grpojit::LinearLogprobsArgs trainer{
      .head = args.head,
      .tokens = {.token_ids = args.outputs.token_ids,
                 .support_ids = args.outputs.support_ids,
                 .temperature = args.sampling.temperature},
      .logprobs = by_request(upload(std::vector<float>(kRequests)), DType::kFloat32)};

  // Planning compiles, so the capture holds only launches.
  grpojit::Runtime runtime;
  const grpojit::PlanOptions options{.device = grpojit::Device::cuda()};
  const grpojit::Result<grpojit::Plan> plan = runtime.plan(args, options);
  check(plan.status());
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));
  cudaGraphExec_t replay = example::capture(*plan, args, stream);

  const auto copy = [&](void* to, const void* from, size_t bytes) {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
  };
  std::vector<int64_t> ids(kRequests);
  std::vector<float> sampled(kRequests);
  std::vector<float> replayed(kRequests);
  for (int64_t step = 0; step < 6; ++step) {
    // This stands for the model: a hidden state is the last token's row of the weight.
    for (int64_t i = 0; i < kRequests; ++i)
      copy(hidden + i * kHidden, weight + ids[i] * kHidden, kRowBytes);
    copy(position, &step, sizeof(step));
    check(cudaGraphLaunch(replay, stream));
    check(runtime.linear_logprobs(trainer, options, {stream}));
    copy(ids.data(), args.outputs.token_ids.data, kRequests * sizeof(int64_t));
    copy(sampled.data(), args.outputs.logprobs.data, kRequests * sizeof(float));
    copy(replayed.data(), trainer.logprobs.data, kRequests * sizeof(float));
    check(cudaStreamSynchronize(stream));
    for (int64_t i = 0; i < kRequests; ++i)
      std::printf("%5d (%7.4f)", static_cast<int>(ids[i]), sampled[i]);
    std::printf("\n");
    if (sampled != replayed) example::fail("the trainer's log-probs are not the sampler's");
  }
}
