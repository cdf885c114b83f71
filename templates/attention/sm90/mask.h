// Hides the pairs of a tile on an edge of the tree, by giving them a score of minus infinity.
#pragma once

#include "templates/attention/sm90/tiles.h"

namespace grpojit::kernel {

// `hidden(r, i)` takes one of the thread's rows and one of its columns.
template <int kColumns, typename Hidden>
GRPOJIT_INLINE void hide(Sums<kColumns>& scores, Hidden hidden) {
#pragma unroll
  for (int i = 0; i < scores.kPerRow; ++i) {
#pragma unroll
    for (int r = 0; r < scores.kRows; ++r) {
      if (hidden(r, i)) scores.at(r, i) = -infinity();
    }
  }
}

// The thread's column `i` of a row in shared memory. Neighbours come in one load.
template <typename T>
GRPOJIT_INLINE T of_column(const T* row, int i) {
  struct alignas(8) Pair {
    T values[2];
  };
  const Pair pair = *reinterpret_cast<const Pair*>(row + FragmentLayout::lane_offset(lane_index()) +
                                                   FragmentLayout::column_offset(i / 2 * 2));
  return pair.values[i % 2];
}

GRPOJIT_INLINE int token_of_row(int block_token, int warp, int r) {
  return block_token + warp * kStoreBoxRows + FragmentLayout::row_offset(lane_index(), r);
}

// For tiles whose rows are queries.
class QueryRowMask {
 public:
  GRPOJIT_INLINE void start(const AttentionArgs& call, int block_token, int warp) {
    query_ = token_of_row(block_token, warp, 0);
    if constexpr (spec::kWindowed) {
#pragma unroll
      for (int r = 0; r < 2; ++r)
        too_shallow_[r] = call.index.depths[smaller(query(r), call.tokens - 1)] - call.window;
    }
  }

  template <int kColumns>
  GRPOJIT_INLINE void apply(Sums<kColumns>& scores, int flags, int first_key, const int* key_ends,
                            const int* key_depths) const {
    if (flags & kFutureKeys) {
      const int own_column = query_ - first_key - scores.lane_offset(lane_index());
      hide(scores, [&](int r, int i) { return scores.column_offset(i) - r * 8 > own_column; });
    }
    if (flags & kEndedKeys)
      hide(scores, [&](int r, int i) { return of_column(key_ends, i) <= query(r); });
    if (spec::kWindowed && (flags & kDistantKeys))
      hide(scores, [&](int r, int i) { return of_column(key_depths, i) <= too_shallow_[r]; });
  }

 private:
  int query(int r) const { return query_ + r * 8; }

  int query_ = 0;
  int too_shallow_[2] = {};
};

// For tiles whose rows are keys.
class KeyRowMask {
 public:
  GRPOJIT_INLINE KeyRowMask(const AttentionArgs& call, int block_token, int warp)
      : key_(token_of_row(block_token, warp, 0)) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int key = key_ + r * 8;
      subtree_size_[r] = key < call.tokens ? call.index.ends[key] - key : 0;
      if constexpr (spec::kWindowed) {
        too_deep_[r] =
            key < call.tokens ? call.index.depths[key] + smaller(call.window, call.tokens) : 0;
      }
    }
  }

  GRPOJIT_INLINE void apply(Sums<kQueryTile>& scores, int flags, int first_query,
                            const int* query_depths) const {
    // A query before the key wraps around, so one comparison serves for both edges.
    const int ahead = first_query - key_;
    const bool whole = ahead >= 8 && ahead + kQueryTile <= subtree_size_[0] &&
                       ahead - 8 + kQueryTile <= subtree_size_[1];
    if (!__all_sync(kAllLanes, whole)) {
      const int lane_ahead = ahead + scores.lane_offset(lane_index());
      hide(scores, [&](int r, int i) {
        return static_cast<u32>(lane_ahead + scores.column_offset(i) - r * 8) >=
               static_cast<u32>(subtree_size_[r]);
      });
    }
    if (spec::kWindowed && (flags & kDistantKeys))
      hide(scores, [&](int r, int i) { return of_column(query_depths, i) >= too_deep_[r]; });
  }

 private:
  int key_;
  int subtree_size_[2];
  int too_deep_[2] = {};
};

}  // namespace grpojit::kernel
