// Draws one of the kept ids by the Gumbel-max trick, twice: a block by its mass, and then an id
// within it. Unlike a search of the cumulative sum, that keeps its choice when the logits change in
// their last bits.
#pragma once

#include "templates/sampler/philox.h"
#include "templates/sampler/survey.h"

namespace grpojit::kernel {

GRPOJIT_INLINE Noise noise_of(const DrawArgs& args, const Token& token) {
  const Field& positions = args.positions;
  return {read<u64>(args.seeds.at(token.sequence, token.position)),
          positions.data == nullptr
              ? 0
              : static_cast<u64>(
                    read_index(positions.at(token.sequence, token.position), positions.element))};
}

// A block's entry in the race, with the lowest rank as the winner.
struct BlockEntry {
  int block;
  float base;  // Its score at a mass of 1, which is its maximum's.

  Rank with_mass(float mass) const { return rank_of(base + log2(mass), block); }
};

GRPOJIT_INLINE BlockEntry enter_block(const SampledRow& row, const Noise& noise, float best,
                                      int block, BlockMass of) {
  return {block, (of.maximum - best) * row.transform.exponent + noise.gumbel(Noise::kBlock, block)};
}

GRPOJIT_INLINE int draw_whole_block(const SampledRow& row, const Noise& noise, const Kept& kept) {
  Rank winner = kNoRank;
  row.for_each_kept_block(kept.cut, [&](int block, BlockMass of) {
    winner = smaller(winner, enter_block(row, noise, kept.best, block, of).with_mass(of.mass));
  });
  return id_of(lowest_rank(row.team, winner));
}

// Under a filter, a block's kept ids have at most its whole mass, and at least its maximum's. So
// only the few blocks that can still win are read and weighed again.
GRPOJIT_INLINE int draw_filtered_block(const SampledRow& row, const Noise& noise,
                                       const Kept& kept) {
  constexpr int kHeat = 512;  // Blocks that race at a time.
  constexpr int kEach = kHeat / Team::kSize;
  GRPOJIT_TEAM_SHARED BlockEntry contenders[kHeat];
  GRPOJIT_TEAM_SHARED int count;
  const Team team = row.team;
  const Edge last(kept.cut);
  Rank winner = kNoRank;
#pragma unroll 1
  for (int first = 0; first < kColumnBlocks; first += kHeat) {
    BlockEntry entries[kEach];
    Rank at_best[kEach];
    Rank at_worst = smaller(winner, kNoRank - 1);
    for (int i = 0; i < kEach; ++i) {
      const int block = first + i * Team::kSize + team.rank();
      at_best[i] = kNoRank;
      if (block >= kColumnBlocks || row.best_rank(block) > kept.cut) continue;
      const BlockMass of = row.masses[block];
      entries[i] = enter_block(row, noise, kept.best, block, of);
      at_best[i] = entries[i].with_mass(larger(of.mass, 1.0F));
      if (of.maximum > last.logit) at_worst = smaller(at_worst, rank_of(entries[i].base, block));
    }
    if (team.rank() == 0) count = 0;
    const Rank to_beat = lowest_rank(team, at_worst);
    for (int i = 0; i < kEach; ++i) {
      if (at_best[i] <= to_beat) contenders[atomic_add(&count, 1)] = entries[i];
    }
    team.sync();
#pragma unroll 1
    for (int i = group_of(team); i < count; i += kGroups) {
      const BlockEntry entry = contenders[i];
      const float maximum = row.masses[entry.block].maximum;
      ThreadSum sum = 0;
      row.unpack(row.load(entry.block)).for_each([&](int id, float y) {
        if (last.reaches(id, y)) sum += row.power(y, maximum);
      });
      const auto mass = static_cast<float>(group_sum(sum));
      if (mass > 0) winner = smaller(winner, entry.with_mass(mass));
    }
    winner = lowest_rank(team, winner);
  }
  return id_of(winner);
}

GRPOJIT_INLINE int draw_id(const SampledRow& row, const Noise& noise, const Kept& kept,
                           bool is_filtered) {
  const int block =
      is_filtered ? draw_filtered_block(row, noise, kept) : draw_whole_block(row, noise, kept);
  const float maximum = row.masses[block].maximum;
  Rank winner = kNoRank;
  row.for_each_kept_in(block, kept.cut, [&](int id, float y) {
    const float score = (y - maximum) * row.transform.exponent + noise.gumbel(Noise::kId, id);
    winner = smaller(winner, rank_of(score, id));
  });
  return id_of(lowest_rank(row.team, winner));
}

}  // namespace grpojit::kernel
