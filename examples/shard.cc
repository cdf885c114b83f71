// A head whose vocabulary is split over all of this machine's GPUs, with NCCL between them. Each
// rank is a thread here; with a process for each, only the making of the communicators differs.

#include <nccl.h>

#include <thread>

#include "gpu_support.h"

namespace shard {

using example::check;
using example::upload;
using grpojit::DType;

constexpr int64_t kTokens = 32;
constexpr int64_t kHidden = 128;
constexpr int64_t kVocab = 5003;
constexpr int64_t kTarget = 4321;

void run_rank(grpojit::Runtime& runtime, ncclComm_t communicator, int rank, int ranks) {
  check(cudaSetDevice(rank));
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));
  const int64_t first = kVocab * rank / ranks;
  const int64_t rows = kVocab * (rank + 1) / ranks - first;
  const std::vector<float> hidden = example::waves(kTokens * kHidden);
  const std::vector<float> whole = example::waves(kVocab * kHidden);
  const std::vector<float> weight(whole.begin() + first * kHidden,
                                  whole.begin() + (first + rows) * kHidden);
  float* logprobs = upload(std::vector<float>(kTokens));

  const auto all_reduce = [communicator](float* data, size_t count, void* on) {
    const ncclResult_t result = ncclAllReduce(data, data, count, ncclFloat, ncclSum, communicator,
                                              static_cast<cudaStream_t>(on));
    return result == ncclSuccess
               ? grpojit::Status()
               : grpojit::Status(grpojit::StatusCode::kInternal, ncclGetErrorString(result));
  };
  check(runtime.linear_grpo_loss(
      {.head = {.hidden = {upload(hidden), DType::kFloat32, {1, kTokens, kHidden}},
                .weight = {upload(weight), DType::kFloat32, {rows, kHidden}}},
       .tokens = {.token_ids = {upload(std::vector<int64_t>(kTokens, kTarget)),
                                DType::kInt64,
                                {1, kTokens}}},
       .rollout = {.advantages = {upload(std::vector<float>{1}), DType::kFloat32, {1}}},
       .outputs = {.logprobs = {logprobs, DType::kFloat32, {1, kTokens}}},
       .gradients = {.grad_hidden = {upload(hidden), DType::kFloat32, {1, kTokens, kHidden}},
                     .grad_weight = {upload(weight), DType::kFloat32, {rows, kHidden}}},
       .shard = {.ranks = ranks,
                 .rank = rank,
                 .vocab_offset = first,
                 .vocab_size = kVocab,
                 .all_reduce = all_reduce}},
      {.device = grpojit::Device::cuda(rank)}, {.stream = stream}));

  float logprob = 0;
  check(cudaMemcpyAsync(&logprob, logprobs, sizeof(logprob), cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  std::printf("rank %d of %d: the first log-prob is %.4f\n", rank, ranks, logprob);
  if (!(std::abs(logprob - example::plain_logprob(hidden.data(), whole, kHidden, kTarget)) < 1e-3))
    example::fail("that is not the whole vocabulary's");
}

}  // namespace shard

int main() {
  const int ranks = grpojit::cuda_device_count();
  std::vector<ncclComm_t> communicators(ranks);
  if (ranks == 0 || ncclCommInitAll(communicators.data(), ranks, nullptr) != ncclSuccess)
    example::fail("NCCL found no GPU that it can use");
  grpojit::Runtime runtime;
  std::vector<std::jthread> threads(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    threads[rank] =
        std::jthread(shard::run_rank, std::ref(runtime), communicators[rank], rank, ranks);
}
