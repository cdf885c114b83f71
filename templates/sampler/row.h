// How the sampler sees one row: its settings, and its logits in blocks of columns.
#pragma once

#include "templates/device/runs.h"
#include "templates/head/rows/rows.h"
#include "templates/sampler/groups.h"
#include "templates/sampler/ranks.h"

namespace grpojit::kernel {

inline constexpr int kColumnBlocks = ceil_div(spec::kVocab, kScoreBlockColumns);
inline constexpr int kRunsPerThread = kScoreBlockColumns / kRun / kGroupSize;

GRPOJIT_INLINE Token token_at(const DrawArgs& args, int index) {
  Token token{0, index / args.sequence_length, index % args.sequence_length};
  const float temperature = read_operand(args.filters.temperature, token);
  if (!is_greedy(temperature)) token.inverse_temperature = 1 / temperature;
  return token;
}

// A row's filters. Those that keep every id are 0, 1 and 0.
struct RowFilters {
  int top_k;
  float top_p;
  float min_p;
  bool valid;

  RowFilters(const Filters& filters, const Token& token)
      : top_p(read_operand(filters.top_p, token)), min_p(read_operand(filters.min_p, token)) {
    const float temperature = read_operand(filters.temperature, token);
    const i64 k =
        filters.top_k.data == nullptr
            ? filters.every_top_k
            : read_index(filters.top_k.at(token.sequence, token.position), filters.top_k.element);
    valid = temperature >= 0 && temperature <= kMostTemperature && k >= -1 && top_p >= 0 &&
            top_p <= 1 && min_p >= 0 && min_p <= 1;
    top_k = is_greedy(temperature) ? 1 : (k > 0 && k < spec::kVocab ? static_cast<int>(k) : 0);
  }

  bool any() const { return top_k > 0 || top_p < 1 || min_p > 0; }
};

// The first column of one of a thread's runs in a block.
GRPOJIT_INLINE int run_column(int block, int run, int lane) {
  return block * kScoreBlockColumns + (run * kGroupSize + lane) * kRun;
}

// A thread's share of a block of columns. An id that cannot be drawn has -inf.
struct BlockLogits {
  float values[kRunsPerThread][kRun];
  int first_id;

  int id(int run, int i) const { return first_id + run_column(0, run, 0) + i; }

  // For an `i` that is not a constant, by which registers cannot be indexed.
  GRPOJIT_INLINE Rank rank(int run, int i) const {
    float y = 0;
#pragma unroll
    for (int j = 0; j < kRun; ++j) y = j == i ? values[run][j] : y;
    return rank_of(y, id(run, i));
  }

  // Calls `visit(id, y)`.
  template <typename Visit>
  GRPOJIT_INLINE void for_each(Visit visit) const {
    for (int run = 0; run < kRunsPerThread; ++run) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) visit(id(run, i), values[run][i]);
    }
  }
};

struct SampledRow {
  Team team;
  int index;  // In the chunk.
  Token token;
  Transform transform;
  const Logit* logits;
  const unsigned char* allowed = nullptr;  // A byte for each run of columns.
  BlockMass* masses;
  bool needs_cap;

  SampledRow(const DrawArgs& args, Team its_team, int row)
      : team(its_team),
        index(row),
        token(token_at(args, args.first_row + row)),
        transform(row_transform(args.transform, token)),
        logits(reinterpret_cast<const Logit*>(
            args.has_head() ? args.logits.row(row)
                            : args.logits.at(token.sequence, token.position))),
        masses(args.room.masses + i64{row} * kColumnBlocks),
        needs_cap(!args.fused) {
    const Field& mask = args.filters.allowed;
    if (mask.data != nullptr)
      allowed = reinterpret_cast<const unsigned char*>(mask.at(token.sequence, token.position));
  }

  // A bit for each column of the run at `column`.
  static u32 existing(int column) {
    if constexpr (spec::kVocab % kRun == 0) return column < spec::kVocab ? 0xff : 0;
    return (1U << smaller(larger(spec::kVocab - column, 0), kRun)) - 1;
  }
  u32 permitted(int column) const {
    return allowed != nullptr && column < spec::kVocab ? allowed[column / kRun] & existing(column)
                                                       : existing(column);
  }

  float capped_logit(Logit logit) const {
    return needs_cap ? capped<spec::kSoftcap>(to_float(logit), transform) : to_float(logit);
  }
  // It is -inf where the id cannot be drawn.
  float at(int id) const {
    const bool may_draw = (permitted(id / kRun * kRun) >> id % kRun & 1) != 0;
    return may_draw ? capped_logit(logits[id]) : -infinity();
  }
  float power(float y, float maximum) const {
    return fast_exp2((y - maximum) * transform.exponent);
  }
  // No id of the block has a lower rank.
  Rank best_rank(int block) const {
    return rank_of(masses[block].maximum, block * kScoreBlockColumns);
  }

  // A thread's share of a block as it is in memory, so that its loads can stay in flight.
  struct Loaded {
    Run<Logit> runs[kRunsPerThread];
    u32 permitted[kRunsPerThread];
    int block;
  };

  GRPOJIT_INLINE Loaded load(int block) const {
    Loaded loaded;
    loaded.block = block;
    for (int run = 0; run < kRunsPerThread; ++run) {
      const int column = run_column(block, run, lane_of(team));
      loaded.permitted[run] = permitted(column);
      if (spec::kAligned && (spec::kVocab % kRun == 0 || column + kRun <= spec::kVocab)) {
        loaded.runs[run] =
            *reinterpret_cast<const Run<Logit>*>(logits + smaller(column, spec::kVocab - kRun));
      } else {
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          loaded.runs[run].values[i] = logits[smaller(column + i, spec::kVocab - 1)];
      }
    }
    return loaded;
  }

  GRPOJIT_INLINE BlockLogits unpack(const Loaded& loaded) const {
    BlockLogits block;
    block.first_id = run_column(loaded.block, 0, lane_of(team));
    for (int run = 0; run < kRunsPerThread; ++run) {
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        block.values[run][i] = capped_logit(loaded.runs[run].values[i]);
      if (group_ballot(loaded.permitted[run] != 0xff) == 0) continue;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if ((loaded.permitted[run] >> i & 1) == 0) block.values[run][i] = -infinity();
      }
    }
    return block;
  }

  // Calls `visit(logits)` for each block that may hold an id up to the cut. A group takes one while
  // its next loads. Neighbours go to different groups, since the likely ids often lie together.
  template <typename Visit>
  GRPOJIT_INLINE void read_blocks(Rank cut, Visit visit) const {
#pragma unroll 1
    for (int first = group_of(team); first < kColumnBlocks; first += Team::kSize) {
      const int own = first + lane_of(team) * kGroups;
      u32 wanted = group_ballot(own < kColumnBlocks && best_rank(own) <= cut);
      if (wanted == 0) continue;
      Loaded next = load(first + lowest_bit(wanted) * kGroups);
#pragma unroll 1
      while (wanted != 0) {
        const BlockLogits current = unpack(next);
        wanted &= wanted - 1;
        if (wanted != 0) next = load(first + lowest_bit(wanted) * kGroups);
        visit(current);
      }
    }
  }

  // Calls `visit(rank)` for each id in the range. It is quick if they are a small part of the row.
  template <typename Visit>
  GRPOJIT_INLINE void for_each_in(RankRange range, Visit visit) const {
    const float high = logit_of(range.first);
    const float low = logit_of(range.last);
    read_blocks(range.last, [&](const BlockLogits& block) {
      for (int run = 0; run < kRunsPerThread; ++run) {
        u32 near = 0;
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          if (block.values[run][i] >= low && block.values[run][i] <= high) near |= 1U << i;
        }
#pragma unroll 1
        for (; near != 0; near &= near - 1) {
          if (const Rank rank = block.rank(run, lowest_bit(near)); range.holds(rank)) visit(rank);
        }
      }
    });
  }

  // The team calls `visit(block, mass)` for every block that has an id up to the cut.
  template <typename Visit>
  GRPOJIT_INLINE void for_each_kept_block(Rank cut, Visit visit) const {
#pragma unroll 2
    for (int block = team.rank(); block < kColumnBlocks; block += Team::kSize) {
      const BlockMass of = masses[block];
      if (rank_of(of.maximum, block * kScoreBlockColumns) <= cut && of.mass != 0) visit(block, of);
    }
  }

  // The team calls `visit(id, y)` for every id of the block up to the cut.
  template <typename Visit>
  GRPOJIT_INLINE void for_each_kept_in(int block, Rank cut, Visit visit) const {
#pragma unroll 1
    for (int i = team.rank(); i < kScoreBlockColumns; i += Team::kSize) {
      const int id = block * kScoreBlockColumns + i;
      const float y = at(id);
      if (rank_of(y, id) <= cut) visit(id, y);
    }
  }
};

}  // namespace grpojit::kernel
