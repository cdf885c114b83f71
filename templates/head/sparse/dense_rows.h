// Lists the rows that need the GEMMs under a support. One block.
#pragma once

#include "templates/device/team_algorithms.h"
#include "templates/head/abi/entries.h"

namespace grpojit::kernel {

GRPOJIT_KERNEL(list_dense_rows, DenseRowArgs) {
  const auto is_dense = [&](int row) { return !args.ranges[args.rows.token(row)].is_sparse; };
  const int count =
      enumerate(team, 0, args.rows.count(), is_dense, [&](int row, bool dense, int place) {
        if (dense) args.tokens[place] = args.rows.token(row);
      });
  if (team.rank() == 0) args.bounds[1] = count;
}

}  // namespace grpojit::kernel
