// Types that the library and the kernels share. Kernels compile with no system headers.
#pragma once

namespace grpojit::abi {

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned int;
using u16 = unsigned short;

// Numbered like the public `DType`.
enum class Element : int { kF32, kBF16, kF16, kF64, kBool, kU8, kI8, kI16, kI32, kI64 };

constexpr int element_bytes(Element element) {
  switch (element) {
    case Element::kF64:
    case Element::kI64:
      return 8;
    case Element::kF32:
    case Element::kI32:
      return 4;
    case Element::kBF16:
    case Element::kF16:
    case Element::kI16:
      return 2;
    default:
      return 1;
  }
}

// Both pass on a NaN in their first argument.
template <typename T>
constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}
template <typename T>
constexpr T larger(T a, T b) {
  return b > a ? b : a;
}

template <typename T>
constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

// One value or row for each token. A per-sequence tensor has no position stride, and a packed one
// or a plain matrix no sequence stride. Null data means absent.
struct Field {
  char* data = nullptr;
  i64 sequence_stride = 0;  // In bytes.
  i64 position_stride = 0;
  Element element = Element::kF32;

  constexpr char* at(int sequence, int position) const {
    return data + sequence * sequence_stride + position * position_stride;
  }
  constexpr char* row(int index) const { return at(0, index); }
};

// A list of values for each token: a row of a padded tensor, or a run of a flat one.
struct ListField {
  Field rows;      // A flat tensor has no strides here.
  i64 stride = 0;  // Between a list's values, in bytes.
};

// A number for each token, or `otherwise` where the field is absent. A device scalar has no
// strides.
struct Operand {
  Field field;
  float otherwise = 0;
};

enum class Fault : int {
  kNone,
  kTokenId,
  kSequenceOffsets,
  kSequenceLength,
  kGroupOffsets,
  kTemperature,
  kSupportOffsets,
  kScoreOffsets,
  kSupportId,
  kScoreId,
  kSamplingSetting,
  kNothingToDraw,
  kLogitNotFinite,
  kLossScale,
  kNumItems,
  kNumSequences,
  kSubtreeEnd,
  kSubtreeNesting
};

constexpr i64 status_word(Fault fault, int position) {
  return static_cast<i64>(fault) << 32 | position;
}

}  // namespace grpojit::abi
