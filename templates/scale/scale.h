// Multiplies a gradient in place, unless the factor is 1.
#pragma once

#include "templates/device/fields.h"
#include "templates/device/runs.h"
#include "templates/device/team.h"
#include "templates/scale/args.h"

namespace grpojit::kernel {

GRPOJIT_KERNEL(scale_gradient, ScaleArgs) {
  const float factor = read_float(args.factor.data, args.factor.element);
  if (factor == 1) return;
  const i64 runs = ceil_div<i64>(args.count, kRun);
#pragma unroll 1
  for (i64 run = i64{team.block()} * Team::kSize + team.rank(); run < runs;
       run += i64{args.blocks} * Team::kSize) {
    char* address = args.gradient.data + run * kRun * element_bytes(args.gradient.element);
    const auto count = static_cast<int>(smaller<i64>(args.count - run * kRun, kRun));
    float values[kRun];
    load_run(address, args.gradient.element, 0, count, values);
#pragma unroll
    for (float& value : values) value *= factor;
    store_run(address, args.gradient.element, 0, count, values);
  }
}

}  // namespace grpojit::kernel
