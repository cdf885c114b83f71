// Statistics, objective and gradient of each row in one kernel. The second read should hit cache.
#pragma once

#include "templates/head/rows/rows.h"

namespace grpojit::kernel {

GRPOJIT_KERNEL(row_one_pass, RowArgs) {
  using Source = spec::CoefficientSource;
  const RowJob job = find_row(args, team.block());
  RowStatistics statistics{};
  Coefficients coefficients{};
  if (job.live()) {
    statistics = sum_row(args, job);
    const bool publish = team.rank() == 0;
    if (publish) publish_statistics(args.batch, args.outputs, job.index, job.token, statistics);
    const auto inputs = Source::load(args.batch, args.loss, job.index, job.token);
    coefficients = Source::apply(args.batch, args.loss, job.index, inputs, statistics, publish);
  }
  write_gradient(args, job, statistics, coefficients, 0, spec::kVocab);
}

}  // namespace grpojit::kernel
