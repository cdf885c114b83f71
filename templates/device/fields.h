// Reads and checks of tensors whose dtypes are only known at launch.
#pragma once

#include "templates/device/portability.h"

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
