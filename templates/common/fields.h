// Reads and writes of per-token tensors, whose dtypes are only known at launch.
#pragma once

#include "templates/abi/batch.h"
#include "templates/common/portability.h"

namespace grpojit::kernel {

template <typename T>
GRPOJIT_INLINE T read(const char* address) {
  return *reinterpret_cast<const T*>(address);
}

// For int32 and int64.
GRPOJIT_INLINE i64 read_index(const char* address, Element element) {
  return element == Element::kI64 ? read<i64>(address) : read<int>(address);
}

// Out of line, since a copy at every read would be much of a kernel's compile time.
GRPOJIT_OUTLINE float read_converted(const char* address, Element element) {
  if (element == Element::kF64) return static_cast<float>(read<double>(address));
  if (element == Element::kBF16) return to_float(read<BFloat16>(address));
  if (element == Element::kF16) return to_float(read<Float16>(address));
  return static_cast<float>(read_index(address, element));
}

// For the floating-point dtypes, int32 and int64.
GRPOJIT_INLINE float read_float(const char* address, Element element) {
  return element == Element::kF32 ? read<float>(address) : read_converted(address, element);
}

GRPOJIT_INLINE float read_or(const Field& field, const Token& token, float absent) {
  if (field.data == nullptr) return absent;
  return read_float(field.at(token.sequence, token.position), field.element);
}

GRPOJIT_INLINE float read_operand(const Operand& operand, const Token& token) {
  return read_or(operand.field, token, operand.otherwise);
}

GRPOJIT_INLINE void write(const Field& field, const Token& token, float value) {
  if (field.data == nullptr) return;
  *reinterpret_cast<float*>(field.at(token.sequence, token.position)) = value;
}

GRPOJIT_INLINE void publish_statistics(const Batch& batch, const TokenOutputs& outputs, int index,
                                       const Token& token, const RowStatistics& statistics) {
  batch.statistics[index] = statistics;
  write(outputs.logprobs, token, statistics.logprob);
  write(outputs.entropy, token, statistics.entropy);
}

// Of several faults the same one is kept in every run: that with the lowest word.
GRPOJIT_OUTLINE void report_fault(i64* word, Fault fault, int position) {
  if (word == nullptr) return;
  atomic_replace_zero(word, status_word(fault, position));
  atomic_min(word, status_word(fault, position));
}

inline constexpr int kNoPosition = 0x7fffffff;

// The first index in [0, count) for which `reached` holds, or count.
template <typename Predicate>
GRPOJIT_INLINE int partition_point(int count, Predicate reached) {
  int low = 0;
#pragma unroll 1
  while (low < count) {
    const int middle = low + (count - low) / 2;
    if (reached(middle)) {
      count = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// The first of `segments + 1` offsets that is not part of a rise from 0 to `end`, or kNoPosition.
template <typename Team>
int first_bad_offset(Team team, const Field& offsets, int segments, int end,
                     bool may_end_early = false) {
  int first = kNoPosition;
#pragma unroll 1
  for (int i = team.rank(); i <= segments; i += Team::kSize) {
    const i64 offset = read_index(offsets.row(i), offsets.element);
    const bool rises =
        i == 0 ? offset == 0 : offset >= read_index(offsets.row(i - 1), offsets.element);
    if (!rises || offset > end || (i == segments && offset != end && !may_end_early))
      first = smaller(first, i);
  }
  return team.minimum(first);
}

}  // namespace grpojit::kernel
