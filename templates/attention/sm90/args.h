#pragma once

#include "templates/attention/sm90/work_list.h"
#include "templates/device/tile_layout.h"

namespace grpojit::abi {

// Two warpgroups multiply, and one thread of a third loads for them.
inline constexpr int kAttentionWarps = 8;
inline constexpr int kAttentionThreads = (kAttentionWarps + 4) * 32;
inline constexpr int kAttentionSharedBytes = 227 << 10;

// What the backward needs of a tile of one head's queries.
struct alignas(16) TileStatistics {
  float log2_sums[kQueryTile];  // Infinite past the last token.
  float deltas[kQueryTile];
};

// The gradients are made in up to three passes, each with its own tickets.
enum Pass : int { kKeyPass, kValuePass, kQueryPass, kPasses };

struct HopperAttentionArgs {
  TensorMap q, k, v, grad_output;  // Stacks with a matrix for each head.
  AttentionArgs call;
  int* tickets_drawn;          // [kPasses], all 0 at first.
  TileStatistics* statistics;  // [heads, query tiles]
  // These two are in the order of the registers that they come from.
  float* query_sums;  // [heads, query tiles, 64 x head size], or null.
  float* slot_sums;   // [slots, 128 x (head size + value size)]
  Splitting splitting;

  constexpr WorkList list() const { return {call.index.work, call.tokens}; }
  constexpr int group() const { return call.heads / call.kv_heads; }
  constexpr int query_tiles() const { return first_query_tile(list().blocks()); }
  constexpr int tile_number(int query, int head) const {
    return head * query_tiles() + query / kQueryTile;
  }
  // One pass takes five products where two take seven, but adds to `query_sums` in every step.
  // Those stay in L2 only if many blocks of keys meet the same queries at about the same time.
  bool takes_one_pass() const {
    constexpr int kLeastBlocks = 8;
    return query_sums != nullptr && call.window >= kLeastBlocks * kBlockTokens &&
           list().order().key_side_tiles >= i64{kLeastBlocks} * query_tiles();
  }
  constexpr bool tree_is_good() const {
    return *call.index.seal == TreeIndex::seal_of(call.tokens);
  }
};

}  // namespace grpojit::abi
