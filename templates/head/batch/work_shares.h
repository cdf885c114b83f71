// Writes the output `gradient_work`.
#pragma once

#include "templates/device/team.h"
#include "templates/head/abi/staircase.h"

namespace grpojit::kernel {

GRPOJIT_KERNEL(publish_work, WorkArgs) {
  if (team.rank() != 0) return;
  const WorkTally tally = args.summary == nullptr ? WorkTally{} : args.summary->work;
  for (int i = 0; i < 2; ++i) {
    const float left_out = tally.left_out[i] / static_cast<float>(larger(tally.rows, 1));
    *reinterpret_cast<float*>(args.shares.row(i)) = args.wanted[i] ? 1 - left_out : 0.0F;
  }
}

}  // namespace grpojit::kernel
