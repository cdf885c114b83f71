// Which tiles a tree has, and in what order multiprocessors take them. The tests run this on the
// host.
//
// Tokens are cut into blocks of 128. The keys that a block of queries sees lie in itself, and in
// the blocks that hold its first token's ancestors, which are linked. The queries that see a block
// of keys are one run, which starts at that block.
#pragma once

#include "templates/attention/args.h"

namespace grpojit::abi {

inline constexpr int kBlockTokens = 128;
// A block of keys meets its queries a tile at a time.
inline constexpr int kQueryTile = 64;
inline constexpr int kCostClasses = 31;

// Whether a multiprocessor keeps a block's queries and streams keys past them, or the reverse.
enum Side : int { kQuerySide, kKeySide };

struct alignas(16) BlockSummary {
  int min_end, max_end;
  int min_depth, max_depth;
  // The block of the parent of this one's first token, or -1.
  int parent;
  // The next block on a path that has come up through this one from a later block, or -1.
  int onward;
  int cost_class[2];  // For each side: at most 2^class tiles.
};

// Blocks are taken dearest class first, so that the cheap ones fill the gaps at the end. Within a
// class they keep their order, so that neighbours run together and share their operands in L2.
struct alignas(16) WorkOrder {
  i64 key_side_tiles;
  int class_sizes[2][kCostClasses];
};

// The layout of `TreeIndex::work`.
struct WorkList {
  int* words;
  int tokens;

  constexpr int blocks() const { return ceil_div(tokens, kBlockTokens); }
  WorkOrder& order() const { return *reinterpret_cast<WorkOrder*>(words); }
  BlockSummary* summaries() const { return reinterpret_cast<BlockSummary*>(&order() + 1); }
  int* sorted_blocks(Side side) const {
    return reinterpret_cast<int*>(summaries() + blocks()) + side * blocks();
  }
};

constexpr int cost_class_of(int tiles) {
  int cost_class = 0;
  while (1 << cost_class < tiles) ++cost_class;
  return cost_class;
}

constexpr int first_query_tile(int block) { return block * (kBlockTokens / kQueryTile); }
constexpr int end_query_tile(const BlockSummary& keys) {
  return ceil_div(keys.max_end, kQueryTile);
}

// A shared prompt's keys may have more queries than a multiprocessor's whole share. So their run is
// cut into pieces, whose sums go to slots in the workspace.
struct Splitting {
  int wanted_pieces;  // No piece need be shorter than this share of all the work.
  int slots;
};

// A block, a head, and for a split block one piece.
struct WorkItem {
  int block;
  int head;  // Of queries on their side, and of keys on theirs.
  int piece;
  int pieces;        // Some of the last may be empty.
  int piece_stride;  // Between the tickets of a block's pieces.
};

// Turns tickets, which count up from 0, into work. Split blocks come first, so their tickets also
// number their slots.
class Tickets {
 public:
  // `group` is the number of items that each key head has.
  Tickets(WorkList list, Side side, int kv_heads, int group, Splitting splitting = {})
      : list_(list),
        side_(side),
        kv_heads_(kv_heads),
        group_(group),
        class_(cost_class_of(ceil_div(list.tokens, kQueryTile))),
        piece_class_(class_) {
    if (side == kQuerySide) return;
    constexpr int kShortestClass = 3;
    const i64 tiles = list.order().key_side_tiles * kv_heads;
    for (i64 slots = 0; piece_class_ > kShortestClass; --piece_class_) {
      slots = 2 * (slots + i64{size_of(piece_class_)} * kv_heads);
      if (slots > splitting.slots || i64{splitting.wanted_pieces} << (piece_class_ - 1) < tiles)
        break;
    }
  }

  // False once the work has run out. Tickets must not fall from one call to the next.
  bool find(int ticket, WorkItem& item) {
    for (; class_ >= 0; --class_) {
      const int blocks = size_of(class_);
      const int pieces = side_ == kQuerySide ? 1 : 1 << larger(class_ - piece_class_, 0);
      const u32 place = ticket - first_ticket_;
      const u32 items = blocks * pieces * kv_heads_ * group_;
      if (place < items) {
        const u32 run = place / group_ / blocks;
        item = {list_.sorted_blocks(side_)[first_block_ + place / group_ % blocks],
                static_cast<int>(run / pieces * group_ + place % group_),
                static_cast<int>(run % pieces), pieces, blocks};
        return true;
      }
      first_ticket_ += static_cast<int>(items);
      first_block_ += blocks;
    }
    return false;
  }

  int piece_tiles() const { return 1 << piece_class_; }

 private:
  int size_of(int cost_class) const { return list_.order().class_sizes[side_][cost_class]; }

  WorkList list_;
  Side side_;
  int kv_heads_;
  int group_;
  int class_;
  int piece_class_;
  int first_ticket_ = 0;
  int first_block_ = 0;
};

enum StepFlag : int {
  // Why some pair of a step's tile may be hidden.
  kFutureKeys = 1,
  kEndedKeys = 2,
  kDistantKeys = 4,
  // Its place in its item.
  kFirstStep = 8,
  kLastStep = 16,
  kNoMoreSteps = 32,
  kSplitItem = 64,
  kSlotUnit = 128  // The bits from here on are a split item's slot.
};

// `query` and `key` are first tokens, and `head` is the queries'.
struct alignas(16) Step {
  int flags, query, key, head;
};

// Visits the steps of a block of queries, from its own keys up to the root.
template <int kKeyTile, typename Visit>
void for_each_key_tile(WorkList list, const WorkItem& item, int window, Visit visit) {
  const BlockSummary own = list.summaries()[item.block];
  const int query = item.block * kBlockTokens;
  const int query_end = smaller(query + kBlockTokens, list.tokens);
  const auto masks_of = [&](const BlockSummary& keys) {
    return (keys.min_end < query_end ? kEndedKeys : 0) |
           (own.max_depth - keys.min_depth >= window ? kDistantKeys : 0);
  };
  int flags = kFirstStep | kFutureKeys | masks_of(own);
  int above = own.parent;
  for (int block = item.block; block >= 0;) {
    BlockSummary next{};
    if (above >= 0) next = list.summaries()[above];
    if (own.min_depth - next.max_depth >= window) above = -1;
    const int key = block * kBlockTokens;
    if (kKeyTile < kBlockTokens && key + kKeyTile < list.tokens) {
      visit(Step{flags, query, key + kKeyTile, item.head});
      flags &= ~kFirstStep;
    }
    visit(Step{flags | (above < 0 ? kLastStep : 0), query, key, item.head});
    block = above;
    above = next.onward;
    flags = masks_of(next);
  }
}

// Visits the steps of a piece of a block of keys. They start from the far end, which neighbouring
// blocks share.
template <bool kWindowed, typename Visit>
void for_each_query_tile(WorkList list, const WorkItem& item, int ticket, int piece_tiles,
                         int group, int window, Visit visit) {
  const BlockSummary keys = list.summaries()[item.block];
  const int end = end_query_tile(keys) - item.piece * piece_tiles;
  const int lowest = larger(end - piece_tiles, first_query_tile(item.block));
  int flags = kFirstStep | (item.pieces > 1 ? kSplitItem + ticket * kSlotUnit : 0);
  for (int tile = end - 1; tile >= lowest; --tile) {
    if constexpr (kWindowed) {
      const int block = tile * kQueryTile / kBlockTokens;
      const BlockSummary queries = list.summaries()[block];
      const int gap = queries.min_depth - keys.max_depth;
      // Going back a token lowers the depth by 1 at most, so whole tiles are out of reach. The
      // lowest is never skipped, since some step must be the last.
      if (gap >= window && tile > lowest) {
        tile = larger(first_query_tile(block) - (gap - window) / kQueryTile, lowest + 1);
        continue;
      }
      flags &= ~kDistantKeys;
      if (queries.max_depth - keys.min_depth >= window) flags |= kDistantKeys;
    }
    for (int member = 0; member < group; ++member) {
      const bool last = tile == lowest && member == group - 1;
      visit(Step{flags | (last ? kLastStep : 0), tile * kQueryTile, item.block * kBlockTokens,
                 item.head * group + member});
      flags &= ~kFirstStep;
    }
  }
}

}  // namespace grpojit::abi
