// The two small kernels between a chunk's first GEMM and its other two, in one launch. The block
// that finishes the objective last selects the rows.
#pragma once

// Leaves out the two kernels of their own, which would only add to the compile time.
#define GRPOJIT_MERGED_KERNELS

#include "templates/head/batch/objective_kernel.h"
#include "templates/head/batch/select.h"

namespace grpojit::kernel {

// True in one block, which then sees what all of them wrote. `finished` is left at 0 again.
GRPOJIT_INLINE bool is_last_block(Team team, int& finished) {
  __threadfence();
  team.sync();
  bool last = false;
  if (team.rank() == 0) last = atomicAdd(&finished, 1) + 1 == static_cast<int>(gridDim.x);
  if (__syncthreads_or(last) == 0) return false;
  if (team.rank() == 0) finished = 0;
  __threadfence();
  return true;
}

GRPOJIT_KERNEL(chunk_objective, ChunkObjectiveArgs) {
  evaluate_sequence(args.objective, team);
  if (is_last_block(team, args.objective.batch.summary->finished_blocks))
    select_active_rows(args.select, team);
}

}  // namespace grpojit::kernel
