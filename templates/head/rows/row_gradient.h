// Writes a range of a row's gradient with aligned 16-byte accesses, and a peeled head and tail.
#pragma once

#include "templates/device/cuda/team.h"
#include "templates/head/rows/packs.h"

namespace grpojit::kernel {

// The columns [begin, end), of which [body_begin, body_end) are whole packs.
struct ColumnRange {
  int begin;
  int body_begin;
  int body_end;
  int end;

  // The peeled column that this thread takes, or `end` and beyond for none.
  int peeled_column() const {
    if constexpr (kWholePacks) return end;
    const int head = body_begin - begin;
    const int rank = static_cast<int>(threadIdx.x);
    return rank < head ? begin + rank : body_end + rank - head;
  }
};

// Shifted loads touch up to a pack either side, so a row that is not aligned peels that too. It
// also peels up to a cache line, or every warp would store parts of sectors.
GRPOJIT_INLINE ColumnRange split_columns(const Gradient* row, int begin, int end) {
  constexpr int kMargin = spec::kAligned ? 0 : kPack;
  constexpr int kLine = 128 / sizeof(Gradient);
  static_assert(spec::kAligned || kLine + 3 * kPack <= spec::kThreads);
  const auto to_line =
      static_cast<int>(-(reinterpret_cast<u64>(row + begin + kMargin) / sizeof(Gradient)) % kLine);
  const int body_begin = spec::kAligned ? begin : smaller(begin + kMargin + to_line, end);
  return {begin, body_begin, body_begin + larger(end - kMargin - body_begin, 0) / kPack * kPack,
          end};
}

GRPOJIT_INLINE void write_zeros(const RowJob& job, int begin, int end) {
  if (!job.needs_zeros) return;
  Gradient* row = job.gradient;
  const ColumnRange range = split_columns(row, begin, end);
  const float zeros[kPack] = {};
#pragma unroll 1
  for (int column = range.body_begin + static_cast<int>(threadIdx.x) * kPack;
       column < range.body_end; column += spec::kThreads * kPack) {
    store_pack(row + column, zeros);
  }
  if (range.peeled_column() < end) assign(row[range.peeled_column()], 0);
}

template <int kCount>
GRPOJIT_INLINE void logits_to_gradient(float (&values)[kCount], int column, const RowGradient& row,
                                       const Transform& transform) {
  float y[kCount];
#pragma unroll
  for (int j = 0; j < kCount; ++j) {
    y[j] = capped<spec::kSoftcap>(values[j], transform);
    values[j] = column_gradient(fma(y[j] - row.anchor, row.exponent, -row.log2_sum), row);
  }
  const int target = row.target - column;
  // One pack of a row holds the target, so the whole warp nearly always skips this.
  if (__builtin_expect(static_cast<u32>(target) < kCount, 0)) {
    asm volatile("");
#pragma unroll
    for (int j = 0; j < kCount; ++j) values[j] = j == target ? row.at_target : values[j];
  }
#pragma unroll
  for (int j = 0; j < kCount; ++j) values[j] = through_cap<spec::kSoftcap>(values[j], y[j]);
}

template <int kUnroll, bool kShifted, bool kOverwrites>
GRPOJIT_INLINE void write_body(const Logit* logits, Gradient* gradient, const ColumnRange& range,
                               const RowGradient& row, const Transform& transform) {
  constexpr int kStride = spec::kThreads * kPack;
  const int last = range.body_end - kPack;
#pragma unroll 1
  for (int base = range.body_begin; base < range.body_end; base += kUnroll * kStride) {
    const int first = base + static_cast<int>(threadIdx.x) * kPack;
    Pack packs[kUnroll];
    load_packs<kShifted>(logits, [&](int i) { return smaller(first + i * kStride, last); }, packs);
    if constexpr (kOverwrites) __syncthreads();
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int column = first + i * kStride;
      if (column > last) continue;
      float values[kPack];
#pragma unroll
      for (int j = 0; j < kPack; ++j) values[j] = element_of(packs[i], j, Logit{});
      logits_to_gradient(values, column, row, transform);
      store_pack(gradient + column, values);
    }
  }
}

// `logits[c]` must be column c throughout [begin, end). kOverwrites says that a narrower gradient
// lands on logits that other threads read: it only trails them, so a barrier a pass is enough.
template <int kUnroll, bool kOverwrites>
GRPOJIT_INLINE void write_gradient_range(const Logit* logits, Gradient* gradient, int begin,
                                         int end, const RowGradient row,
                                         const Transform& transform) {
  const ColumnRange range = split_columns(gradient, begin, end);
  const int peeled = range.peeled_column();
  // Converting it here would hold the body's loads back until this one is done.
  const Logit peeled_logit = peeled < end ? logits[peeled] : Logit{};
  if constexpr (kOverwrites) __syncthreads();

  if (!spec::kAligned && misalignment(logits + range.body_begin) != 0) {
    write_body<2, true, kOverwrites>(logits, gradient, range, row, transform);
  } else {
    write_body<kUnroll, false, kOverwrites>(logits, gradient, range, row, transform);
  }
  if (peeled >= end) return;
  float value[1] = {to_float(peeled_logit)};
  logits_to_gradient(value, peeled, row, transform);
  assign(gradient[peeled], value[0]);
}

}  // namespace grpojit::kernel
