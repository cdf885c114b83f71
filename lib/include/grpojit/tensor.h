// Views of the caller's memory. A view owns nothing.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <type_traits>

namespace grpojit {

enum class DType : int32_t {
  kFloat32 = 0,
  kBFloat16 = 1,
  kFloat16 = 2,
  kFloat64 = 3,
  kBool = 4,
  kUInt8 = 5,
  kInt8 = 6,
  kInt16 = 7,
  kInt32 = 8,
  kInt64 = 9,
};

inline constexpr int kMaxRank = 3;

// A default-constructed view is absent: an optional input not given, or an output not wanted.
template <typename Void>
struct BasicTensor {
  Void* data = nullptr;
  DType dtype = DType::kFloat32;
  int32_t rank = -1;
  std::array<int64_t, kMaxRank> shape{};
  std::array<int64_t, kMaxRank> strides{};  // In elements.

  BasicTensor() = default;

  // Without `element_strides`, the tensor is contiguous and row-major.
  BasicTensor(Void* memory, DType type, std::span<const int64_t> sizes,
              std::span<const int64_t> element_strides = {})
      : data(memory), dtype(type), rank(static_cast<int32_t>(sizes.size())) {
    // Calls refuse such a view by its rank.
    if (!element_strides.empty() && element_strides.size() != sizes.size()) rank = kMaxRank + 1;
    if (rank > kMaxRank) return;
    uint64_t dense = 1;
    for (size_t axis = sizes.size(); axis-- > 0;) {
      shape[axis] = sizes[axis];
      strides[axis] = element_strides.empty() ? static_cast<int64_t>(dense) : element_strides[axis];
      dense *= static_cast<uint64_t>(sizes[axis]);
    }
  }

  BasicTensor(Void* memory, DType type, std::initializer_list<int64_t> sizes,
              std::initializer_list<int64_t> element_strides = {})
      : BasicTensor(memory, type, std::span(sizes), std::span(element_strides)) {}

  template <typename Other>
    requires(std::is_const_v<Void> && !std::is_const_v<Other>)
  BasicTensor(const BasicTensor<Other>& other)
      : data(other.data),
        dtype(other.dtype),
        rank(other.rank),
        shape(other.shape),
        strides(other.strides) {}

  bool present() const { return rank >= 0; }
};

using Tensor = BasicTensor<void>;
using ConstTensor = BasicTensor<const void>;

// A number known on the host, or a one-element tensor that is read on the device.
struct Scalar {
  double value = 0;
  ConstTensor tensor;

  Scalar(double host_value) : value(host_value) {}
  Scalar(const ConstTensor& on_device) : tensor(on_device) {}
  Scalar(const Tensor& on_device) : tensor(on_device) {}
};

// Scratch memory on the call's device, aligned to `kBufferAlignment`.
struct Buffer {
  void* data = nullptr;
  size_t bytes = 0;
};

inline constexpr size_t kBufferAlignment = 256;

enum class DeviceKind : int32_t { kCpu = 0, kCuda = 1 };

// Where a call's tensors live, and so where it runs.
struct Device {
  DeviceKind kind = DeviceKind::kCpu;
  int32_t index = 0;

  static Device cpu() { return {}; }
  static Device cuda(int32_t ordinal = 0) { return {DeviceKind::kCuda, ordinal}; }

  bool operator==(const Device&) const = default;
};

}  // namespace grpojit
