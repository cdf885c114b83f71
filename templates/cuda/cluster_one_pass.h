// Statistics, objective and gradient of each row, with one read and one write.
#pragma once

#include "templates/cuda/cluster_rows.h"

namespace grpojit::kernel {

GRPOJIT_KERNEL(row_one_pass, RowArgs) {
  using Source = spec::CoefficientSource;
  __shared__ Source::Inputs inputs;
  __shared__ RowGradient gradient;
  __shared__ bool has_gradient;
  const SliceJob own = find_slice(args);
  const RowJob& job = own.job;
  if (!job.live()) return write_zeros(job, own.begin, own.end);

  const Slice slice = sum_row_in_cluster(
      args, own,
      [&] {
        if (lane_index() == 0) inputs = Source::load(args.batch, args.loss, job.index, job.token);
      },
      [&](const RowStatistics& statistics, bool publish) {
        if (lane_index() != 0) return;
        const Coefficients coefficients =
            Source::apply(args.batch, args.loss, job.index, inputs, statistics, publish);
        has_gradient = !coefficients.zero();
        gradient = row_gradient(job.token.target, statistics, coefficients, args.transform.slope,
                                args.normalised);
      });
  slice.wait_for(own.begin, own.end);
  team.sync();
  if (!has_gradient) return write_zeros(job, own.begin, own.end);
  write_gradient_range<2, false>(slice.row(), job.gradient, own.begin, own.end, gradient,
                                 args.transform);
}

}  // namespace grpojit::kernel
