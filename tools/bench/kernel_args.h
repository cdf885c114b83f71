// The arguments of the benchmark's own kernels.
#pragma once

#include "templates/device/basics.h"

namespace grpojit::abi {

// Every matrix is contiguous, and the `wide` one is in float64.
struct BenchArgs {
  Field matrix;
  Field weight;
  double* wide = nullptr;
  double* row_results = nullptr;  // Two for each row.
  int first_row = 0;
  int columns = 0;
  int vocab = 0;

  int* token_ids = nullptr;
  float* old_logprobs = nullptr;
  const float* advantages = nullptr;
  const bool* mask = nullptr;
  int* support_ids = nullptr;  // [tokens, kReplayWidth], if tokens have supports.
  double* support_entropy = nullptr;
  double live_tokens = 0;
  bool keeps_ids = false;
  float input_scale = 1;
  i64 packs = 0;
};

inline constexpr int kReplayWidth = 128;
inline constexpr int kBenchThreads = 256;
inline constexpr int kReadPacksPerBlock = 2048;

}  // namespace grpojit::abi
