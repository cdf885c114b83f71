// Runs the first GEMM's epilogue on the logits that the sampler stored. A row's sums leave out its
// target, so they can only follow the draw, and this gives their bits without reading the weight
// again.
#pragma once

#include "templates/abi/sampler.h"
#include "templates/cuda/epilogue/scores.h"
#include "templates/cuda/fragment.h"

namespace grpojit::kernel {

// One warp takes one block of its rows.
GRPOJIT_KERNEL(rescore_blocks, RescoreArgs) {
  const Extent extent{args.product.rows.limit, args.product.columns, 0};
  const int blocks = ceil_div(extent.n, kScoreBlockColumns);
  const i64 warp = i64{team.block()} * Team::kWarps + warp_index();
  Fragment fragment{{},
                    {},
                    static_cast<int>(warp / blocks) * kStoreBoxRows,
                    static_cast<int>(warp % blocks) * kScoreBlockColumns};
  if (fragment.warp_row >= extent.m) return;
#pragma unroll
  for (int r = 0; r < Fragment::kRows; ++r) {
    const int row = fragment.row(r);
    if (row >= extent.m || args.room.draws[row].scoring != Scoring::kByScores) continue;
    const float* logits =
        reinterpret_cast<const float*>(args.room.logits.row(row)) + fragment.first_column();
#pragma unroll
    for (int i = 0; i < Fragment::kPerRow; i += 2) {
      const float2 pair = *reinterpret_cast<const float2*>(logits + Fragment::column_offset(i));
      fragment.at(r, i) = pair.x;
      fragment.at(r, i + 1) = pair.y;
    }
  }
  ScoresEpilogue<Fragment>(args.product, extent, fragment).finish(args.product, extent, fragment);
}

}  // namespace grpojit::kernel
