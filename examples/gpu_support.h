// What the GPU examples share.
#pragma once

#include <cuda_runtime_api.h>
#include <grpojit/grpojit.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

namespace example {

[[noreturn]] inline void fail(const char* message) {
  std::fprintf(stderr, "%s\n", message);
  std::exit(EXIT_FAILURE);
}

inline void check(cudaError_t error) {
  if (error != cudaSuccess) fail(cudaGetErrorString(error));
}

inline void check(const grpojit::Status& status) {
  if (!status.ok()) fail(status.message().c_str());
}

inline std::vector<float> waves(int64_t count) {
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = std::sin(static_cast<float>(i * i % 9973)) / 2;
  return values;
}

// On the current device. It is never freed, as these programs are short.
template <typename T>
T* upload(const std::vector<T>& values) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, values.size() * sizeof(T)));
  check(cudaMemcpy(memory, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
  return static_cast<T*>(memory);
}

// Captures one run of a plan, with a workspace of its own, in a CUDA graph.
template <typename Args>
cudaGraphExec_t capture(const grpojit::Plan& plan, const Args& args, cudaStream_t stream) {
  const grpojit::Buffer workspace{upload(std::vector<char>(plan.workspace_bytes())),
                                  plan.workspace_bytes()};
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  check(plan.run(args, {stream, workspace}));
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&replay, graph));
  check(cudaGraphDestroy(graph));
  return replay;
}

// One token's log-prob, the slow way.
inline double plain_logprob(const float* hidden, const std::vector<float>& weight, int64_t width,
                            int64_t id) {
  std::vector<double> logits(weight.size() / width);
  for (size_t i = 0; i < weight.size(); ++i)
    logits[i / width] += double{weight[i]} * hidden[i % width];
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit);
  return logits[id] - std::log(sum);
}

}  // namespace example
