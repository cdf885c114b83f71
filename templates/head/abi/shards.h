// What the ranks of a split vocabulary tell each other of each token.
#pragma once

#include "templates/head/abi/rows.h"

namespace grpojit::abi {

// Of the softmax over one shard alone.
struct alignas(16) ShardShare {
  float log2_mass;       // Of the sum of its exponentials.
  float log2_mass_rest;  // What one float cannot hold of that.
  float entropy;
  float logprob;  // 1 if the target is in another shard.
};

struct ShardArgs {
  Batch batch;
  ShardShare* shares;  // [ranks, tokens].
  TokenOutputs outputs;
  Transform transform;
  bool scaled_anchors;  // See `RowStatistics`.
  int ranks;
  int rank;
  bool empty;  // The shard is all padding, and has no statistics.
};

inline constexpr int kShardTokensPerBlock = 256;

}  // namespace grpojit::abi
