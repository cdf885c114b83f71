// Finds the least entropy that `top_entropy_quantile` keeps, and how many tokens reach it.
#pragma once

#include "templates/device/team.h"
#include "templates/head/abi/batch.h"

namespace grpojit::kernel {

GRPOJIT_KERNEL(find_entropy_threshold, EntropyThresholdArgs) {
  const Batch& batch = args.batch;
  const int live = batch.summary->live_bounds[1];
  if (live == 0) return;
  // An interpolated quantile keeps the same tokens as the order statistic above it. The margin
  // stops rounding from lifting a whole position to the next.
  const double position = (1 - args.quantile) * (live - 1);
  const int order = static_cast<int>(GRPOJIT_MATH(ceil)(position * (1 - 1e-12)));

  const auto count_below = [&](u32 bits) {
    int count = 0;
    for (int slot = team.rank(); slot < live; slot += Team::kSize) {
      count += batch.statistics[batch.live[slot]].entropy < bit_cast<float>(bits) ? 1 : 0;
    }
    return team.sum(count);
  };
  // Entropies are not negative, so they order like their bits.
  u32 threshold = 0;
  int dropped = 0;
  for (u32 bit = 1U << 30; bit != 0; bit >>= 1) {
    if ((threshold | bit) >= bit_cast<u32>(infinity())) continue;
    const int below = count_below(threshold | bit);
    if (below > order) continue;
    threshold |= bit;
    dropped = below;
  }
  if (team.rank() != 0) return;
  batch.summary->entropy_threshold = bit_cast<float>(threshold);
  batch.summary->entropy_kept = live - dropped;
}

}  // namespace grpojit::kernel
