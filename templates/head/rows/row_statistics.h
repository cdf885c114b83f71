// The log-prob and entropy of each row.
#pragma once

#include "templates/head/rows/rows.h"

namespace grpojit::kernel {

GRPOJIT_KERNEL(row_statistics, RowArgs) {
  const RowJob job = find_row(args, team.block());
  if (!job.live() || (args.wanted != nullptr && !args.wanted[job.index])) return;
  const RowStatistics statistics = sum_row(args, job);
  if (team.rank() != 0) return;
  // Reading the token again frees its registers for the sums.
  publish_statistics(args.batch, args.outputs, job.index, args.batch.tokens[job.index], statistics);
}

}  // namespace grpojit::kernel
