// Attention over a prefix tree in float64, written straight from docs/attention.md.
#pragma once

#include "grpojit/operations.h"
#include "tools/case/array.h"

namespace grpojit::reference {

struct AttentionShape {
  int64_t heads = 4;
  int64_t kv_heads = 2;
  int64_t head_size = 16;
  int64_t value_size = 16;
  DType dtype = DType::kFloat32;
  bool sinks = false;
};

// The `subtree_ends` of a forest in which about this share of the tokens are leaves.
std::vector<int64_t> random_tree(int64_t tokens, double leaves, unsigned seed);

// subtree_ends, q, k, v, grad_output and perhaps sinks.
tools::Arrays random_attention(const std::vector<int64_t>& subtree_ends,
                               const AttentionShape& shape, unsigned seed);

// The output, the log-sum-exp and every gradient. It reads no tensor of `settings`.
tools::Arrays attention(const tools::Arrays& inputs, const Attention& settings);

}  // namespace grpojit::reference
