// Hands out the pieces of a buffer in order. With no buffer, it only counts their bytes.
#pragma once

#include <algorithm>

#include "grpojit/tensor.h"
#include "lib/base/elements.h"
#include "templates/abi/product.h"

namespace grpojit::head {

class Arena {
 public:
  explicit Arena(void* base) : base_(static_cast<char*>(base)) {}

  template <typename T>
  T* take(int64_t count) {
    const size_t offset = used_;
    used_ += abi::round_up<size_t>(count * sizeof(T), kBufferAlignment);
    peak_ = std::max(peak_, used_);
    return base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + offset);
  }

  // Rows are padded to whole cache lines.
  abi::Field matrix(int64_t rows, int64_t columns, DType dtype) {
    const int64_t pitch = abi::round_up<int64_t>(columns, abi::kBoxSide) * size_of(dtype);
    return {
        .data = take<char>(rows * pitch), .position_stride = pitch, .element = to_element(dtype)};
  }

  // What is taken after rewinding shares memory with what was taken since the mark.
  size_t mark() const { return used_; }
  void rewind(size_t mark) { used_ = mark; }
  size_t peak() const { return peak_; }

 private:
  char* base_;
  size_t used_ = 0;
  size_t peak_ = 0;
};

}  // namespace grpojit::head
