// The log-prob and entropy of each row, through shared memory.
#pragma once

#include "templates/cuda/cluster_rows.h"

namespace grpojit::kernel {

GRPOJIT_KERNEL(row_statistics, RowArgs) {
  const SliceJob own = find_slice(args);
  if (own.job.live())
    sum_row_in_cluster(args, own, [] {}, [](const RowStatistics& /*row*/, bool /*publish*/) {});
}

}  // namespace grpojit::kernel
