// Takes each rank's statistics of its own shard to those of the whole vocabulary. Between the two
// kernels, the shares are summed over the ranks.
#pragma once

#include "templates/device/team.h"
#include "templates/head/abi/shards.h"
#include "templates/head/tokens.h"

namespace grpojit::kernel {

inline constexpr float kNoMass = -1e30F;

template <typename Visit>
GRPOJIT_INLINE void for_each_own_token(const ShardArgs& args, Team team, Visit visit) {
  const int end = smaller((team.block() + 1) * kShardTokensPerBlock, args.batch.token_count);
#pragma unroll 1
  for (int index = team.block() * kShardTokensPerBlock + team.rank(); index < end;
       index += Team::kSize)
    visit(index, args.batch.tokens[index]);
}

GRPOJIT_INLINE ShardShare& share_of(const ShardArgs& args, int rank, int index) {
  return args.shares[i64{rank} * args.batch.token_count + index];
}

// A row's anchor as a base-2 exponent.
GRPOJIT_INLINE double anchor_exponent(const ShardArgs& args, int index, float anchor) {
  if (args.scaled_anchors) return anchor;
  return static_cast<double>(anchor) *
         row_transform(args.transform, args.batch.tokens[index]).exponent;
}

GRPOJIT_INLINE ShardShare own_share(const ShardArgs& args, int index, const Token& token) {
  const bool foreign = token.target == kForeign;
  const RowStatistics row =
      args.empty ? RowStatistics{0, 0, 0, -infinity()} : args.batch.statistics[index];
  const double mass = anchor_exponent(args, index, row.anchor) + row.log2_sum;
  if (mass <= kNoMass) return {kNoMass, 0, 0, foreign ? 1.0F : -infinity()};
  const auto high = static_cast<float>(mass);
  return {high, static_cast<float>(mass - high), row.entropy, foreign ? 1.0F : row.logprob};
}

// Every other rank's place gets zeros, so that the sum is an exact gather.
GRPOJIT_KERNEL(share_statistics, ShardArgs) {
  for_each_own_token(args, team, [&](int index, const Token& token) {
#pragma unroll 1
    for (int rank = 0; rank < args.ranks; ++rank) share_of(args, rank, index) = {};
    if (token.target != kMasked) share_of(args, args.rank, index) = own_share(args, index, token);
  });
}

GRPOJIT_INLINE float log2_ratio(const ShardShare& a, const ShardShare& b) {
  return (a.log2_mass - b.log2_mass) + (a.log2_mass_rest - b.log2_mass_rest);
}

GRPOJIT_INLINE RowStatistics whole_statistics(const ShardArgs& args, int index) {
  int heaviest = 0;
#pragma unroll 1
  for (int rank = 1; rank < args.ranks; ++rank) {
    if (log2_ratio(share_of(args, rank, index), share_of(args, heaviest, index)) > 0)
      heaviest = rank;
  }
  const ShardShare top = share_of(args, heaviest, index);
  float others = 0;
#pragma unroll 1
  for (int rank = 0; rank < args.ranks; ++rank)
    others += rank == heaviest ? 0.0F : exp2(log2_ratio(share_of(args, rank, index), top));

  // If no shard has the target, its log-prob stays NaN.
  RowStatistics whole{not_a_number()};
#pragma unroll 1
  for (int rank = 0; rank < args.ranks; ++rank) {
    const ShardShare share = share_of(args, rank, index);
    const float log_weight = log2_ratio(share, top) * kLn2 - log1p(others);
    whole.entropy += exp(log_weight) * (share.entropy - log_weight);
    if (share.logprob <= 0) whole.logprob = share.logprob + log_weight;
    if (rank != args.rank || args.empty) continue;
    // The anchor stays this shard's own, since its stored scores are measured from it.
    const RowStatistics own = args.batch.statistics[index];
    whole.anchor = own.anchor;
    whole.log2_sum = own.log2_sum - log_weight / kLn2;
    if (share.log2_mass != kNoMass) continue;
    const double above_anchor =
        top.log2_mass - anchor_exponent(args, index, own.anchor) + top.log2_mass_rest;
    whole.log2_sum =
        static_cast<float>(smaller<double>(above_anchor, -kNoMass)) + log1p(others) / kLn2;
  }
  return whole;
}

GRPOJIT_KERNEL(merge_statistics, ShardArgs) {
  for_each_own_token(args, team, [&](int index, const Token& token) {
    if (token.target != kMasked)
      publish_statistics(args.batch, args.outputs, index, token, whole_statistics(args, index));
  });
}

}  // namespace grpojit::kernel
