// The gradient of each row, or of a slab of it, from stored statistics and coefficients.
#pragma once

#include "templates/common/rows.h"

namespace grpojit::kernel {

GRPOJIT_KERNEL(row_backward, RowArgs) {
  const RowJob job = find_row(args, team.block());
  RowStatistics statistics{};
  Coefficients coefficients{};
  if (job.live()) {
    statistics = args.batch.statistics[job.index];
    coefficients = args.batch.coefficients[job.index];
  }
  write_gradient(args, job, statistics, coefficients);
}

}  // namespace grpojit::kernel
