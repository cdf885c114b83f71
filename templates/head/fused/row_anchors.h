// A row's anchor on the tensor-core routes, and its statistics from the sums of its blocks. The
// sampler shares this with the trainer, to get the same bits.
#pragma once

#include "templates/device/runs.h"
#include "templates/head/fused/block_sums.h"
#include "templates/head/tokens.h"

namespace grpojit::kernel {

struct alignas(16) Octet {
  BFloat16 values[8];
};

// Copies a row of hidden states, and returns this lane's part of its dot product with `weights`.
template <bool kAligned>
GRPOJIT_INLINE float gather_and_dot(const BFloat16* source, Octet* gathered, const Octet* weights,
                                    int hidden) {
  float sum = 0;
#pragma unroll(kAligned ? 4 : 1)
  for (int i = lane_index(); i < hidden / 8; i += kWarpSize) {
    Octet input;
    if constexpr (kAligned) {
      input = bit_cast<Octet>(__ldg(reinterpret_cast<const uint4*>(source) + i));
    } else {
#pragma unroll
      for (int j = 0; j < 8; ++j) input.values[j] = source[i * 8 + j];
    }
    const auto weight = bit_cast<Octet>(__ldg(reinterpret_cast<const uint4*>(weights) + i));
    gathered[i] = input;
    float part = 0;
#pragma unroll
    for (int j = 0; j < 8; ++j)
      part = fma(to_float(input.values[j]), to_float(weight.values[j]), part);
    sum += part;
  }
  return sum;
}

// A warp gathers the row's hidden states, and finds its target's logit on the way.
GRPOJIT_INLINE RowAnchor anchor_row(const ScoreRowArgs& args, int row) {
  const Token token = args.batch.tokens[args.rows.token(row)];
  const int target = token.readable_target();
  const auto* source =
      reinterpret_cast<const BFloat16*>(args.hidden_states.at(token.sequence, token.position));
  auto* gathered = reinterpret_cast<Octet*>(args.inputs.row(row));
  const auto* weights = reinterpret_cast<const Octet*>(args.weight.row(target));
  float logit = is_whole_run(source, kRun)
                    ? gather_and_dot<true>(source, gathered, weights, args.hidden)
                    : gather_and_dot<false>(source, gathered, weights, args.hidden);
  logit = warp_sum(logit);
  if (args.bias != nullptr) logit += args.bias[target];
  logit = capped<spec::kSoftcap>(logit, args.transform);
  const float exponent = row_transform(args.transform, token).exponent;
  const float anchor = larger(::floorf(logit * exponent), kLeastAnchor);
  return {token.target, anchor, token.target == kForeign ? -infinity() : logit, exponent};
}

// Part p of a row merges its blocks p, p + kRowParts and so on. The parts are then merged in order.
inline constexpr int kRowParts = kScoreRowThreads / kScoreRowsPerBlock;

GRPOJIT_INLINE BlockSums merge(BlockSums a, BlockSums b) {
  const bool a_leads = !(b.anchor > a.anchor);
  const BlockSums high = a_leads ? a : b;
  const BlockSums low = a_leads ? b : a;
  const float drop = low.anchor - high.anchor;
  const float factor = fast_exp2(drop);
  return {high.anchor, fma(factor, low.sum, high.sum),
          fma(factor, fma(drop, low.sum, low.weighted), high.weighted),
          at_least(a.maximum, b.maximum)};
}

GRPOJIT_INLINE RowStatistics statistics_of(const RowAnchor& row, const BlockSums& others) {
  return add_target(others.anchor, others.sum, others.weighted,
                    fma(row.target_logit, row.exponent, -others.anchor));
}

}  // namespace grpojit::kernel
