// How the sampler sees one row: its settings, and its logits in blocks of columns.
#pragma once

#include "templates/common/rows.h"
#include "templates/common/runs.h"
#include "templates/common/sampler/ranks.h"

namespace grpojit::kernel {

inline constexpr int kColumnBlocks = ceil_div(spec::kVocab, kScoreBlockColumns);

// A group takes one block of columns at a time: a warp on a GPU, and the one thread on the CPU.
#ifdef __CUDA_ARCH__
inline constexpr int kGroupSize = kWarpSize;
inline constexpr int kBlocksInFlight = 4;
using ThreadSum = float;
GRPOJIT_INLINE float group_max(float value) { return warp_max(value); }
GRPOJIT_INLINE float group_sum(float value) { return warp_sum(value); }
GRPOJIT_INLINE bool group_any(bool value) { return __any_sync(kAllLanes, value); }
#else
inline constexpr int kGroupSize = 1;
inline constexpr int kBlocksInFlight = 1;
using ThreadSum = double;  // Of a whole block, over which a float's errors would add up.
GRPOJIT_INLINE float group_max(float value) { return value; }
GRPOJIT_INLINE float group_sum(double value) { return static_cast<float>(value); }
GRPOJIT_INLINE bool group_any(bool value) { return value; }
#endif
inline constexpr int kGroups = Team::kSize / kGroupSize;
inline constexpr int kRunsPerThread = kScoreBlockColumns / kRun / kGroupSize;

GRPOJIT_INLINE Token token_at(const DrawArgs& args, int index) {
  Token token{0, index / args.sequence_length, index % args.sequence_length};
  const float temperature = read_operand(args.filters.temperature, token);
  if (temperature != 0) token.inverse_temperature = 1 / temperature;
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
    valid = (temperature == 0 || (temperature >= 1e-4F && temperature <= 1e4F)) && k >= -1 &&
            top_p >= 0 && top_p <= 1 && min_p >= 0 && min_p <= 1;
    top_k = temperature == 0 ? 1 : (k > 0 && k < spec::kVocab ? static_cast<int>(k) : 0);
  }

  bool any() const { return top_k > 0 || top_p < 1 || min_p > 0; }
};

struct SampledRow {
  Team team;
  Token token;
  Transform transform;
  const Logit* logits;
  const unsigned char* allowed = nullptr;  // A byte for each run of columns.
  BlockMass* masses;
  bool needs_cap;

  SampledRow(const DrawArgs& args, Team its_team, int row)
      : team(its_team),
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

  int group() const { return team.rank() / kGroupSize; }
  bool leads_group() const { return team.rank() % kGroupSize == 0; }
  int run_column(int block, int run) const {
    return block * kScoreBlockColumns + (run * kGroupSize + team.rank() % kGroupSize) * kRun;
  }

  // A bit for each column of the run at `column`.
  static u32 existing(int column) {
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

  struct Loaded {
    Run<Logit> run;
    u32 permitted;
  };

  GRPOJIT_INLINE Loaded load(int column) const {
    Loaded loaded{{}, permitted(column)};
    if (spec::kAligned && column + kRun <= spec::kVocab) {
      loaded.run = *reinterpret_cast<const Run<Logit>*>(logits + column);
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        loaded.run.values[i] = logits[smaller(column + i, spec::kVocab - 1)];
    }
    return loaded;
  }

  GRPOJIT_INLINE float value(const Loaded& loaded, int i) const {
    return (loaded.permitted >> i & 1) != 0 ? capped_logit(loaded.run.values[i]) : -infinity();
  }

  // Calls `visit(block, rank, y)` for each id in the range, and reads only the blocks that may
  // hold one. After each of those its whole group calls `finish(block)`.
  template <typename Visit, typename Finish>
  GRPOJIT_INLINE void for_each_kept(RankRange range, Visit visit, Finish finish) const {
#pragma unroll 1
    for (int first = group(); first < kColumnBlocks; first += kGroups * kBlocksInFlight) {
      u32 wanted = 0;
#pragma unroll
      for (int i = 0; i < kBlocksInFlight; ++i) {
        const int block = first + i * kGroups;
        if (block < kColumnBlocks && best_rank(block) <= range.last) wanted |= 1U << i;
      }
#pragma unroll 1
      for (int run = 0; run < kRunsPerThread && wanted != 0; ++run) {
        Loaded loaded[kBlocksInFlight] = {};
#pragma unroll
        for (int i = 0; i < kBlocksInFlight; ++i) {
          if ((wanted >> i & 1) != 0) loaded[i] = load(run_column(first + i * kGroups, run));
        }
        // The loads move up a queue, since registers cannot be indexed and unrolling takes long to
        // compile.
#pragma unroll 1
        for (int i = 0; i < kBlocksInFlight; ++i) {
          const Loaded current = loaded[0];
#pragma unroll
          for (int j = 1; j < kBlocksInFlight; ++j) loaded[j - 1] = loaded[j];
          if ((wanted >> i & 1) == 0) continue;
          const int block = first + i * kGroups;
#pragma unroll
          for (int j = 0; j < kRun; ++j) {
            const float y = value(current, j);
            if (!range.may_hold(y)) continue;
            const Rank rank = rank_of(y, run_column(block, run) + j);
            if (range.holds(rank)) visit(block, rank, y);
          }
          if (run == kRunsPerThread - 1) finish(block);
        }
      }
    }
  }

  template <typename Visit>
  GRPOJIT_INLINE void for_each_kept(RankRange range, Visit visit) const {
    for_each_kept(
        range, [&](int /*block*/, Rank rank, float y) { visit(rank, y); }, [](int /*block*/) {});
  }

  // Calls `visit(block, mass)` for each block that has an id up to the cut.
  template <typename Visit>
  GRPOJIT_INLINE void for_each_kept_block(Rank cut, Visit visit) const {
#pragma unroll 1
    for (int block = team.rank(); block < kColumnBlocks; block += Team::kSize) {
      if (best_rank(block) <= cut && masses[block].mass != 0) visit(block, masses[block]);
    }
  }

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
