#include "lib/base/elements.h"

#include <bit>
#include <cmath>
#include <cstring>

namespace grpojit {
namespace {

float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

float from_fp16(uint16_t bits) {
  // Read as a float, the magnitude is 2^112 too small; that also holds for subnormals.
  const uint32_t magnitude = (bits & 0x7fffU) << 13;
  const float value = magnitude >= 0x0f800000U ? std::bit_cast<float>(magnitude | 0x7f800000U)
                                               : std::bit_cast<float>(magnitude) * 0x1p112F;
  return (bits & 0x8000U) != 0 ? -value : value;
}

uint16_t to_fp16(float value) {
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 16 & 0x8000U;
  const float magnitude = std::fabs(value);
  if (std::isnan(value)) return 0x7e00;
  if (magnitude >= 65520.0F) return sign | 0x7c00U;
  // Adding a half leaves a subnormal's count of 2^-24 in the low bits, rounded.
  if (magnitude < 0x1p-14F) return sign | (std::bit_cast<uint32_t>(magnitude + 0.5F) & 0x7ffU);
  const auto bits = std::bit_cast<uint32_t>(magnitude);
  return sign | (bits - (112U << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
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
    for (size_t i = 0; i < count; ++i) destination[i] = from_fp16(halves[i]);
  } else {
    std::memcpy(destination, source, count * sizeof(float));
  }
}

void narrow(const float* source, size_t count, abi::Element element, void* destination) {
  auto* halves = static_cast<uint16_t*>(destination);
  if (element == abi::Element::kBF16) {
    for (size_t i = 0; i < count; ++i) halves[i] = to_bf16(source[i]);
  } else if (element == abi::Element::kF16) {
    for (size_t i = 0; i < count; ++i) halves[i] = to_fp16(source[i]);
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
