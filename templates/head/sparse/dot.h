// One logit, as a dot product whose order of sums is fixed.
#pragma once

#include "templates/device/runs.h"
#include "templates/device/team.h"
#include "templates/head/abi/rows.h"
#include "templates/head/tokens.h"

namespace grpojit::kernel {

using Model = spec::Model;

// The hidden states of an fp32 head may be bf16.
GRPOJIT_INLINE bool is_narrow(Element element) {
  return sizeof(Model) == sizeof(float) && element == Element::kBF16;
}

GRPOJIT_INLINE bool holds_whole_runs(const Field& field, int hidden) {
  const u64 all = reinterpret_cast<u64>(field.data) | field.sequence_stride | field.position_stride;
  return all % kPackBytes == 0 && hidden % kRun == 0 && !is_narrow(field.element);
}

// With kWhole there is no branch, so an unrolled loop has several loads in flight.
template <bool kWhole>
GRPOJIT_INLINE void load_model_run(const char* row, bool narrow, int column, int hidden,
                                   float (&values)[kRun]) {
  if constexpr (kWhole) {
    load_whole_run(reinterpret_cast<const Model*>(row) + column, values);
  } else if (narrow) {
    load_run_as<BFloat16>(row, column, hidden - column, values);
  } else {
    load_run_as<Model>(row, column, hidden - column, values);
  }
}

template <bool kWhole>
GRPOJIT_INLINE float partial_dot(Team team, const char* first, bool narrow, const char* second,
                                 int hidden) {
  float sums[kRun] = {};
#pragma unroll(kWhole ? 4 : 1)
  for (int column = team.rank() * kRun; column < hidden; column += Team::kSize * kRun) {
    float a[kRun];
    float b[kRun];
    load_model_run<kWhole>(first, narrow, column, hidden, a);
    load_model_run<kWhole>(second, false, column, hidden, b);
#pragma unroll
    for (int i = 0; i < kRun; ++i) sums[i] = fma(a[i], b[i], sums[i]);
  }
  return ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
}

// Called by a whole team, whose size decides the bits.
GRPOJIT_INLINE float dot_logit(Team team, const char* input, Element element, const Field& weight,
                               const Field& bias, int column, int hidden) {
  const char* row = weight.row(column);
  const bool narrow = is_narrow(element);
  const bool whole =
      !narrow && holds_whole_runs(weight, hidden) && reinterpret_cast<u64>(input) % kPackBytes == 0;
  const float logit = team.sum(whole ? partial_dot<true>(team, input, narrow, row, hidden)
                                     : partial_dot<false>(team, input, narrow, row, hidden));
  if (bias.data == nullptr) return logit;
  return logit + read_float(bias.data + i64{column} * element_bytes(bias.element), bias.element);
}

}  // namespace grpojit::kernel
