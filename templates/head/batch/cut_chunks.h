// Packs whole sequences into chunks of live tokens, greedily.
#pragma once

#include "templates/device/team.h"
#include "templates/head/tokens.h"

namespace grpojit::kernel {

GRPOJIT_KERNEL(cut_chunks, CutChunksArgs) {
  if (team.rank() != 0) return;
  const int* starts = args.batch.sequence_starts;
  int begin = 0;
  args.chunk_starts[0] = 0;
#pragma unroll 1
  for (int chunk = 1; chunk <= args.chunk_count; ++chunk) {
    const auto too_far = [&](int i) { return starts[i] - begin > args.chunk_rows; };
    begin = starts[partition_point(args.batch.sequence_count + 1, too_far) - 1];
    args.chunk_starts[chunk] = begin;
  }
}

}  // namespace grpojit::kernel
