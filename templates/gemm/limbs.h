// Splits fp32 numbers into a high and a low bf16 limb, whose sum is within 2^-16 of the number.
#pragma once

#include "templates/device/runs.h"
#include "templates/device/team.h"
#include "templates/gemm/limb_args.h"

namespace grpojit::kernel {

static_assert(kLimbRun == kRun);

// A huge number is truncated. Rounding might take it to infinity, or leave a low limb of the other
// sign, whose product would overflow the other way.
GRPOJIT_INLINE float high_limb(float value) {
  if (abs(value) > 0x1p64F) return bit_cast<float>(bit_cast<u32>(value) & 0xffff0000U);
  BFloat16 rounded;
  assign(rounded, value);
  return to_float(rounded);
}

// One block takes one row.
GRPOJIT_KERNEL(split_limbs, LimbArgs) {
  const int row = team.block();
#pragma unroll 1
  for (int column = team.rank() * kRun; column < args.columns; column += Team::kSize * kRun) {
    float low[kRun] = {};
    float high[kRun];
    float finite_high[kRun];
    if (row < args.rows)
      load_run_as<float>(args.source.row(row), column, args.columns - column, low);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const bool finite = abs(low[i]) <= kLargestFloat;
      high[i] = high_limb(low[i]);
      finite_high[i] = finite ? high[i] : 0.0F;
      low[i] = finite ? low[i] - high[i] : 0.0F;
    }
    const auto store = [&](char* matrix, const float(&values)[kRun]) {
      if (matrix != nullptr)
        store_run_as<BFloat16>(matrix + row * args.row_bytes, column, kRun, values);
    };
    store(args.high, high);
    store(args.finite_high, finite_high);
    store(args.low, low);
  }
}

}  // namespace grpojit::kernel
