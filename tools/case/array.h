#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "lib/base/elements.h"

namespace grpojit::tools {

// A contiguous tensor in host memory.
struct Array {
  DType dtype = DType::kFloat32;
  std::vector<int64_t> shape;
  std::string bytes;

  Array() = default;
  // Of zeros.
  Array(DType type, std::vector<int64_t> sizes) : dtype(type), shape(std::move(sizes)) {
    int64_t count = size_of(dtype);
    for (const int64_t size : shape) count *= size;
    bytes.resize(count);
  }

  int64_t size() const { return static_cast<int64_t>(bytes.size()) / size_of(dtype); }
  double get(int64_t index) const {
    return read_element(bytes.data() + index * size_of(dtype), dtype);
  }
  void set(int64_t index, double value) {
    write_element(bytes.data() + index * size_of(dtype), dtype, value);
  }

  bool operator==(const Array&) const = default;
};

using Arrays = std::map<std::string, Array>;

}  // namespace grpojit::tools
