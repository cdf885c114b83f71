#include "lib/base/elements.h"

#include <bit>
#include <cmath>
#include <cstring>

// fp16 is converted a hundred times faster by the CPUs that have an instruction for it. Clang's way
// to pick the clone crashes under its thread sanitizer.
#ifdef __clang__
#define GRPOJIT_FOR_EACH_CPU
#else
#define GRPOJIT_FOR_EACH_CPU [[gnu::target_clones("arch=x86-64-v3", "default")]]
#endif

namespace grpojit {
namespace {

// GCC 12 has no type for bf16, which is the upper half of an fp32.
float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

GRPOJIT_FOR_EACH_CPU void from_fp16(const uint16_t* from, size_t count, float* to) {
  for (size_t i = 0; i < count; ++i) to[i] = std::bit_cast<_Float16>(from[i]);
}

GRPOJIT_FOR_EACH_CPU void to_fp16(const float* from, size_t count, uint16_t* to) {
  for (size_t i = 0; i < count; ++i)
    to[i] = std::bit_cast<uint16_t>(static_cast<_Float16>(from[i]));
}

// Calls `visit` with a value of the C++ type that holds `dtype`, which is not a 16-bit float.
template <typename Visit>
auto with_plain_type(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::kFloat32:
      return visit(float{});
    case DType::kFloat64:
      return visit(double{});
    case DType::kInt8:
      return visit(int8_t{});
    case DType::kInt16:
      return visit(int16_t{});
    case DType::kInt32:
      return visit(int32_t{});
    case DType::kInt64:
      return visit(int64_t{});
    default:
      return visit(uint8_t{});
  }
}

bool is_half(DType dtype) { return dtype == DType::kBFloat16 || dtype == DType::kFloat16; }

}  // namespace

void widen(const void* source, abi::Element element, size_t count, float* destination) {
  const auto* halves = static_cast<const uint16_t*>(source);
  if (element == abi::Element::kBF16) {
    for (size_t i = 0; i < count; ++i) destination[i] = from_bf16(halves[i]);
  } else if (element == abi::Element::kF16) {
    from_fp16(halves, count, destination);
  } else {
    std::memcpy(destination, source, count * sizeof(float));
  }
}

void narrow(const float* source, size_t count, abi::Element element, void* destination) {
  auto* halves = static_cast<uint16_t*>(destination);
  if (element == abi::Element::kBF16) {
    for (size_t i = 0; i < count; ++i) halves[i] = to_bf16(source[i]);
  } else if (element == abi::Element::kF16) {
    to_fp16(source, count, halves);
  } else {
    std::memcpy(destination, source, count * sizeof(float));
  }
}

double read_element(const void* address, DType dtype) {
  if (is_half(dtype)) {
    float value = 0;
    widen(address, to_element(dtype), 1, &value);
    return value;
  }
  return with_plain_type(dtype, [&](auto value) {
    std::memcpy(&value, address, sizeof(value));
    return static_cast<double>(value);
  });
}

void write_element(void* address, DType dtype, double value) {
  if (is_half(dtype)) {
    const auto single = static_cast<float>(value);
    return narrow(&single, 1, to_element(dtype), address);
  }
  with_plain_type(dtype, [&](auto stored) {
    stored = static_cast<decltype(stored)>(value);
    std::memcpy(address, &stored, sizeof(stored));
  });
}

}  // namespace grpojit
