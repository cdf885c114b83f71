// The distinct prefixes of a batch, so that a model computes each once. See docs/prefix-tree.md.
// All of it runs on the calling thread, over host memory, and needs no `Runtime`.
#pragma once

#include <cstdint>
#include <vector>

#include "grpojit/export.h"
#include "grpojit/status.h"
#include "grpojit/tensor.h"

namespace grpojit {

// Padded or packed sequences, of at most 2^31 - 1 tokens with their padding. Any strides will do.
struct TokenBatch {
  ConstTensor input_ids;       // Integers: [B, T], or with `cu_seqlens` [total] or [1, total].
  ConstTensor attention_mask;  // Optional, shaped like the ids, of any dtype: 0 at padding, else 1.
  // Optional integers, shaped like the ids, or one row for all. By default a token's position is
  // its column, or its index in its packed sequence.
  ConstTensor position_ids;
  ConstTensor cu_seqlens;  // [S + 1] integers, from 0 to total.
};

// Two tokens share a row if their ids, their positions and all the tokens before them agree. Rows
// are in depth-first order, with larger subtrees first, and equal ones in the batch's order.
struct PrefixTree {
  std::vector<int64_t> tokens;
  std::vector<int64_t> positions;
  std::vector<int32_t> subtree_ends;  // Row i sees row j when j <= i < subtree_ends[j].
  std::vector<int64_t> rows;          // Each of `input_ids`, in row-major order; -1 at padding.
};

GRPOJIT_API Result<PrefixTree> prefix_tree(const TokenBatch& batch);

struct MicroBatchLimits {
  int64_t max_tokens = 0;  // Rows in each micro-batch's own tree.
  int64_t at_least = 1;    // Micro-batches. Some are empty only if there are fewer sequences.
  ConstTensor loads;  // Optional [S] integers, whose sum over a micro-batch has the next limit.
  int64_t max_load = 0;
};

struct MicroBatches {
  int32_t count = 0;
  std::vector<int32_t> of_sequence;  // Each sequence's micro-batch.
};

// Sorts the sequences, and cuts them into as few runs as the limits allow. Among such cuts it
// prefers those that lose little sharing and leave trees of like size.
GRPOJIT_API Result<MicroBatches> micro_batches(const TokenBatch& batch,
                                               const MicroBatchLimits& limits);

}  // namespace grpojit
