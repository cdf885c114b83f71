// The gradient of each row, or of a slab of it, from stored statistics and coefficients.
#pragma once

#include "templates/head/rows/rows.h"

namespace grpojit::kernel {

GRPOJIT_KERNEL(row_backward, RowArgs) {
  const int segments = ceil_div(args.columns, args.segment_columns);
  // The last rows go first, since the statistics kernel has just left them in L2.
  RowJob job = find_row(args, args.row_count - 1 - team.block() / segments);
  const int begin = team.block() % segments * args.segment_columns;
  RowStatistics statistics{};
  Coefficients coefficients{};
  if (job.live()) {
    statistics = args.batch.statistics[job.index];
    coefficients = args.batch.coefficients[job.index];
    // A row with entries stays, whatever its dense part.
    job.needs_zeros = job.needs_zeros || !coefficients.zero();
  }
  write_gradient(args, job, statistics, coefficients, begin,
                 smaller(begin + args.segment_columns, args.columns));
}

}  // namespace grpojit::kernel
