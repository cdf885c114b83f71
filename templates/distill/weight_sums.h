// Sums the weight gradient over the chunks in its own memory, where fp32 sums would not fit. Summed
// in bf16, a few chunks would double its error. So until the last chunk, a run of 8 sums is held as
// fp16's 11 bits each, times one power of two.
#pragma once

#include "templates/device/runs.h"
#include "templates/device/team.h"
#include "templates/distill/args.h"

namespace grpojit::kernel {

// An fp16 number below 2 has this bit clear. The run's 8 such bits hold the power's exponent.
inline constexpr int kSpareBit = 14;

GRPOJIT_INLINE Run<Float16> pack_sums(const float (&sums)[kRun]) {
  u32 exponent = 1;
#pragma unroll
  for (const float sum : sums) exponent = larger(exponent, bit_cast<u32>(sum) >> 23 & 0xffU);
  // Half the power's inverse, so that no sum rounds up to 2. From 2^126 on, and with an infinity
  // or a NaN, the whole run unpacks as not finite.
  const bool is_finite = exponent < 253;
  const float shrink = bit_cast<float>((253 - exponent) << 23);
  exponent = is_finite ? exponent + 1 : 0xffU;
  Run<Float16> packed;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    assign(packed.values[i], is_finite ? sums[i] * shrink : 0.0F);
    packed.values[i].bits |= (exponent >> i & 1U) << kSpareBit;
  }
  return packed;
}

GRPOJIT_INLINE void add_packed_sums(Run<Float16> packed, float (&sums)[kRun]) {
  u32 exponent = 0;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    exponent |= (packed.values[i].bits >> kSpareBit & 1U) << i;
    packed.values[i].bits &= ~(1U << kSpareBit);
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i)
    sums[i] = fma(to_float(packed.values[i]), bit_cast<float>(exponent << 23), sums[i]);
}

GRPOJIT_KERNEL(add_weight_terms, WeightSumArgs) {
  const int runs = args.columns / kRun;
  const int first_row = team.block() * kWeightSumRows;
  const int count = smaller(args.rows - first_row, kWeightSumRows) * runs;
#pragma unroll 1
  for (int run = team.rank(); run < count; run += Team::kSize) {
    const int row = first_row + run / runs;
    const int column = run % runs * kRun;
    Float16* const place = reinterpret_cast<Float16*>(args.gradient.row(row)) + column;
    float sums[kRun];
    load_whole_run(reinterpret_cast<const float*>(args.terms.row(row)) + column, sums);
    if (!args.is_first) add_packed_sums(read_run(place), sums);
    if (args.is_last) {
      store_run_as<BFloat16>(args.gradient.row(row), column, kRun, sums);
    } else {
      write_run(place, kRun, pack_sums(sums));
    }
  }
}

}  // namespace grpojit::kernel
