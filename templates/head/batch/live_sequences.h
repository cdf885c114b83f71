// Counts the sequences that have a live token, for `count_empty_sequences` = false.
#pragma once

#include "templates/device/team.h"
#include "templates/head/abi/batch.h"

namespace grpojit::kernel {

GRPOJIT_KERNEL(count_live_sequences, Batch) {
  int count = 0;
#pragma unroll 1
  for (int i = team.rank(); i < args.sequence_count; i += Team::kSize)
    count += args.sequence_starts[i + 1] > args.sequence_starts[i] ? 1 : 0;
  count = team.sum(count);
  if (team.rank() == 0) args.summary->live_sequences = count;
}

}  // namespace grpojit::kernel
