// Checks the caller's tensors, and reads padded and packed sequences alike.
#pragma once

#include <cstring>
#include <limits>

#include "grpojit/prefix_tree.h"
#include "lib/base/errors.h"

namespace grpojit::tree {

// Of tokens, of sequences and of micro-batches.
inline constexpr int64_t kMaxCount = std::numeric_limits<int32_t>::max();

// A tensor of one or two axes in host memory. One axis, or a single row, stands for every row.
class HostMatrix {
 public:
  HostMatrix() = default;
  explicit HostMatrix(const ConstTensor& tensor);

  bool present() const { return present_; }
  double number(int64_t row, int64_t column) const;

  // Not for a floating dtype.
  int64_t integer(int64_t row, int64_t column) const {
    switch (dtype_) {
      case DType::kInt64:
        return read<int64_t>(row, column);
      case DType::kInt32:
        return read<int32_t>(row, column);
      case DType::kInt16:
        return read<int16_t>(row, column);
      case DType::kInt8:
        return read<int8_t>(row, column);
      default:
        return read<uint8_t>(row, column);
    }
  }

 private:
  template <typename T>
  T read(int64_t row, int64_t column) const {
    T value;
    std::memcpy(&value, data_ + (row * row_stride_ + column * stride_) * int64_t{sizeof(T)},
                sizeof(T));
    return value;
  }

  bool present_ = false;
  const char* data_ = nullptr;
  DType dtype_ = DType::kInt64;
  int64_t row_stride_ = 0;
  int64_t stride_ = 0;
};

// Each sequence's load, summed: element s is the sum over the first s sequences of `order`.
absl::StatusOr<std::vector<int64_t>> running_loads(const MicroBatchLimits& limits,
                                                   std::span<const uint32_t> order);

struct Sequences {
  // Checks all but the mask's values, which the one pass over the tokens does.
  static absl::StatusOr<Sequences> of(const TokenBatch& batch);

  // Where a sequence lies in the tensors.
  struct Extent {
    int64_t row, begin, end;
  };
  Extent operator[](int64_t sequence) const {
    if (!offsets.present()) return {sequence, 0, columns};
    return {0, offsets.integer(0, sequence), offsets.integer(0, sequence + 1)};
  }

  int64_t count;
  int64_t slots;  // Tokens and padding.
  int64_t columns;
  HostMatrix ids, mask, positions, offsets;
};

}  // namespace grpojit::tree
