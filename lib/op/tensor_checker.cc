#include "lib/op/tensor_checker.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <cmath>

#include "lib/base/elements.h"

namespace grpojit::op {
namespace {

std::span<const int64_t> shape_of(const ConstTensor& tensor) {
  return {tensor.shape.data(), static_cast<size_t>(std::clamp(tensor.rank, 0, kMaxRank))};
}

bool has_shape(const ConstTensor& tensor, std::initializer_list<int64_t> shape) {
  if (tensor.rank != std::ssize(shape)) return false;
  const int64_t* actual = tensor.shape.data();
  for (const int64_t size : shape) {
    if (size != *actual++) return false;
  }
  return true;
}

inline bool is_empty(const ConstTensor& tensor) {
  const auto lacks = [&](int axis) { return axis < tensor.rank && tensor.shape[axis] == 0; };
  static_assert(kMaxRank == 3);
  return lacks(0) || lacks(1) || lacks(2);
}

// The stride of an axis with one element means nothing, so it must not spoil the alignment. Not for
// an empty tensor, whose strides are unchecked.
inline int64_t byte_stride(const ConstTensor& tensor, int axis) {
  return tensor.shape[axis] > 1 ? tensor.strides[axis] * size_of(tensor.dtype) : 0;
}

inline bool is_one_of(DType dtype, DTypes dtypes) {
  return static_cast<uint32_t>(dtype) <= static_cast<uint32_t>(DType::kInt64) &&
         (only(dtype) & dtypes) != 0;
}

inline bool is_aligned_to_elements(const ConstTensor& tensor) {
  return (reinterpret_cast<uintptr_t>(tensor.data) & (size_of(tensor.dtype) - 1)) == 0;
}

// No stride reaches this many elements.
constexpr int64_t kBeyondMemory = int64_t{1} << 56;

// Whether it has this shape with no gaps, and fits in memory.
[[gnu::always_inline]] inline bool is_dense(const ConstTensor& tensor,
                                            std::initializer_list<int64_t> shape) {
  if (tensor.rank != std::ssize(shape)) return false;
  uint64_t stride = 1;
#pragma GCC unroll 3
  for (size_t axis = shape.size(); axis-- > 0;) {
    const int64_t size = std::data(shape)[axis];
    if (tensor.shape[axis] != size || static_cast<uint64_t>(tensor.strides[axis]) != stride)
      return false;
    stride *= size;
  }
  return stride <= kBeyondMemory;
}

abi::Field make_field(const ConstTensor& tensor, int64_t sequence_stride, int64_t position_stride) {
  return {.data = static_cast<char*>(const_cast<void*>(tensor.data)),
          .sequence_stride = sequence_stride,
          .position_stride = position_stride,
          .element = to_element(tensor.dtype)};
}

std::string format_dtypes(DTypes dtypes) {
  std::string text;
  for (const std::string_view name : names_in(dtypes))
    text += concat(text.empty() ? "" : " or ", name);
  return text;
}

// Whether each axis steps over all that the axes of smaller strides reach.
bool has_distinct_elements(const ConstTensor& tensor) {
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    int64_t reach = 0;
    for (int other = 0; other < tensor.rank; ++other) {
      if (other == axis || tensor.shape[other] == 1) continue;
      const int64_t stride = std::abs(tensor.strides[other]);
      if (stride <= std::abs(tensor.strides[axis])) reach += stride * (tensor.shape[other] - 1);
    }
    if (std::abs(tensor.strides[axis]) <= reach) return false;
  }
  return true;
}

std::pair<uintptr_t, uintptr_t> byte_range(const ConstTensor& tensor) {
  auto low = reinterpret_cast<uintptr_t>(tensor.data);
  const int64_t size = size_of(tensor.dtype);
  uintptr_t high = low + size;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const int64_t reach = tensor.strides[axis] * (tensor.shape[axis] - 1) * size;
    (reach < 0 ? low : high) += reach;
  }
  return {low, high};
}

}  // namespace

std::string format_shape(std::span<const int64_t> shape) {
  return concat("[", absl::StrJoin(shape, ", "), "]");
}

void TensorChecker::require(const Named& named) {
  if (!named.tensor.present()) fail(invalid(named.name, " is missing"));
}

void TensorChecker::fail_shape(const Named& named, const std::string& wanted) {
  if (named.tensor.rank > kMaxRank) {
    return fail(invalid(named.name, " has more than ", kMaxRank,
                        " axes, or not one stride for each; wanted shape ", wanted));
  }
  fail(invalid(named.name, " has shape ", format_shape(shape_of(named.tensor)), "; wanted ",
               wanted));
}

void TensorChecker::check_memory(const Named& named) {
  const ConstTensor& tensor = named.tensor;
  if (is_empty(tensor)) return;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const double reach =
        static_cast<double>(tensor.strides[axis]) * static_cast<double>(tensor.shape[axis] - 1);
    if (std::abs(reach) > kBeyondMemory)
      fail(invalid(named.name, " has a stride beyond any memory"));
  }
  if (tensor.data == nullptr && purpose_ == Purpose::kRun)
    fail(invalid(named.name, " has a null data pointer"));
  if (!is_aligned_to_elements(tensor))
    fail(invalid(named.name, " is not aligned to its elements' size"));
  if (ok() && named.written && !has_distinct_elements(tensor))
    fail(invalid(named.name, " is written, but its strides make its elements overlap"));
}

bool TensorChecker::check_closely(const Named& named, DTypes dtypes,
                                  std::initializer_list<int64_t> shape) {
  const DType dtype = named.tensor.dtype;
  if (!named.tensor.present()) return false;
  if (!is_one_of(dtype, dtypes)) {
    fail(invalid(named.name, " has dtype ", name_of(dtype), "; wanted ", format_dtypes(dtypes)));
  } else if (!has_shape(named.tensor, shape)) {
    fail_shape(named, format_shape(shape));
  } else {
    check_memory(named);
  }
  return ok();
}

// These checks are a third of a warm call, so the usual tensor passes at a glance. Inlined, each
// caller's rank is a constant.
[[gnu::always_inline]] inline bool TensorChecker::check(const Named& named, DTypes dtypes,
                                                        std::initializer_list<int64_t> shape) {
  if (!ok()) return false;
  const ConstTensor& tensor = named.tensor;
  return (is_dense(tensor, shape) && is_one_of(tensor.dtype, dtypes) && tensor.data != nullptr &&
          is_aligned_to_elements(tensor)) ||
         check_closely(named, dtypes, shape);
}

bool TensorChecker::check_contiguous_rows(const Named& named) {
  const int last = named.tensor.rank - 1;
  if (named.tensor.strides[last] != 1 && named.tensor.shape[last] > 1 && !is_empty(named.tensor)) {
    fail(invalid(named.name, " has stride ", named.tensor.strides[last],
                 " on its last axis; wanted 1"));
  }
  return ok();
}

int TensorChecker::length_of(const Named& named, const char* wanted, int least) {
  require(named);
  const int64_t length = named.tensor.shape[0];
  if (ok() && (named.tensor.rank != 1 || length < least || length > kMaxTokens))
    fail_shape(named, wanted);
  return ok() ? static_cast<int>(length) : least;
}

void TensorChecker::set_batch(const Named& rows, const char* columns_name, const Named& offsets,
                              int64_t max_seqlen) {
  require(rows);
  if (!ok()) return;
  const ConstTensor& tensor = rows.tensor;
  const bool packed = offsets.tensor.present();
  flat_ = tensor.rank == 2;
  if (packed && !flat_)
    return fail_shape(rows, concat("[N, ", columns_name, "], as cu_seqlens is given"));
  if (!flat_ && tensor.rank != 3) {
    return fail_shape(rows, concat("[B, T, ", columns_name, "] or [N, ", columns_name, "]"));
  }
  const int64_t sequences = flat_ ? 1 : tensor.shape[0];
  const int64_t positions = tensor.shape[tensor.rank - 2];
  const int64_t columns = tensor.shape[tensor.rank - 1];
  if (columns < 1 || columns > kMaxColumns) {
    return fail_shape(rows, concat(columns_name, " from 1 to ", kMaxColumns));
  }
  if (std::min(sequences, positions) < 0 || std::max(sequences, positions) > kMaxTokens ||
      sequences * positions > kMaxTokens) {
    return fail_shape(rows, concat("from 0 to ", kMaxTokens, " tokens"));
  }
  shape_ = {.tokens = static_cast<int>(sequences * positions),
            .sequences = static_cast<int>(sequences),
            .longest = static_cast<int>(positions)};
  if (!packed) return;
  shape_.sequences = length_of(offsets, "[B + 1]", shape_.tokens > 0 ? 2 : 1) - 1;
  if (max_seqlen < 0) fail(invalid("max_seqlen is ", max_seqlen, "; wanted 0 or more"));
  if (max_seqlen > 0) shape_.longest = static_cast<int>(std::min(max_seqlen, positions));
}

inline abi::Field TensorChecker::token_field(const ConstTensor& tensor) const {
  if (shape_.tokens == 0) return make_field(tensor, 0, 0);
  return flat_ ? make_field(tensor, 0, byte_stride(tensor, 0))
               : make_field(tensor, byte_stride(tensor, 0), byte_stride(tensor, 1));
}

abi::Field TensorChecker::per_token(const Named& named, DTypes dtypes) {
  const bool good = flat_ ? check(named, dtypes, {shape_.tokens})
                          : check(named, dtypes, {shape_.sequences, shape_.longest});
  return good ? token_field(named.tensor) : abi::Field{};
}

bool TensorChecker::has_token_shape(const ConstTensor& tensor) const {
  return flat_ ? has_shape(tensor, {shape_.tokens})
               : has_shape(tensor, {shape_.sequences, shape_.longest});
}

abi::Field TensorChecker::per_token_or_sequence(const Named& named, DTypes dtypes) {
  if (!ok() || !named.tensor.present()) return {};
  if (has_token_shape(named.tensor)) return per_token(named, dtypes);
  const int64_t sequences = shape_.sequences;
  const bool column = has_shape(named.tensor, {sequences, 1});
  if (!column && !has_shape(named.tensor, {sequences})) {
    fail_shape(
        named,
        concat("[", sequences, "], [", sequences, ", 1] or [",
               flat_ ? concat(shape_.tokens) : concat(sequences, ", ", shape_.longest), "]"));
  }
  if (!(column ? check(named, dtypes, {sequences, 1}) : check(named, dtypes, {sequences})))
    return {};
  return make_field(named.tensor, byte_stride(named.tensor, 0), 0);
}

bool TensorChecker::has_token_rows(const Named& named, DTypes dtypes, int64_t columns) {
  return flat_ ? check(named, dtypes, {shape_.tokens, columns})
               : check(named, dtypes, {shape_.sequences, shape_.longest, columns});
}

abi::Field TensorChecker::token_rows(const Named& named, DTypes dtypes, int64_t columns) {
  const bool good = has_token_rows(named, dtypes, columns) && check_contiguous_rows(named);
  return good ? token_field(named.tensor) : abi::Field{};
}

abi::ListField TensorChecker::token_lists(const Named& named, DTypes dtypes, bool flat,
                                          int64_t length) {
  const bool good = flat ? check(named, dtypes, {length}) : has_token_rows(named, dtypes, length);
  if (!good) return {};
  if (is_empty(named.tensor)) return {.rows = make_field(named.tensor, 0, 0)};
  return {.rows = flat ? make_field(named.tensor, 0, 0) : token_field(named.tensor),
          .stride = byte_stride(named.tensor, named.tensor.rank - 1)};
}

abi::Field TensorChecker::matrix(const Named& named, DTypes dtypes, int64_t rows, int64_t columns) {
  if (!check(named, dtypes, {rows, columns}) || !check_contiguous_rows(named)) return {};
  const int64_t pitch = rows > 1 ? named.tensor.strides[0] : columns;
  if (pitch < columns) {
    fail(invalid(named.name, " has stride ", pitch, " between rows; wanted ", columns, " or more"));
  }
  return make_field(named.tensor, 0, pitch * size_of(named.tensor.dtype));
}

abi::Field TensorChecker::grid_of_rows(const Named& named, DTypes dtypes, int64_t first,
                                       int64_t second, int64_t columns) {
  if (!check(named, dtypes, {first, second, columns}) || !check_contiguous_rows(named)) return {};
  if (is_empty(named.tensor)) return make_field(named.tensor, 0, 0);
  return make_field(named.tensor, byte_stride(named.tensor, 0), byte_stride(named.tensor, 1));
}

abi::Field TensorChecker::vector(const Named& named, DTypes dtypes, int64_t size) {
  if (!check(named, dtypes, {size})) return {};
  return make_field(named.tensor, 0, byte_stride(named.tensor, 0));
}

abi::Field TensorChecker::contiguous_vector(const Named& named, DTypes dtypes, int64_t size) {
  if (!check(named, dtypes, {size}) || !check_contiguous_rows(named)) return {};
  return make_field(named.tensor, 0, 0);
}

abi::Field TensorChecker::dense(const Named& named, DTypes dtypes, abi::i64& count) {
  require(named);
  const ConstTensor& tensor = named.tensor;
  if (tensor.rank > kMaxRank) fail_shape(named, "[N], [V, H] or [B, T, N]");
  count = 1;
  for (int axis = tensor.rank - 1; ok() && axis >= 0; --axis) {
    const int64_t size = tensor.shape[axis];
    if (size > 1 && tensor.strides[axis] != count && !is_empty(tensor))
      fail(invalid(named.name, " is not contiguous"));
    if (size < 0 || __builtin_mul_overflow(count, size, &count))
      fail(invalid(named.name, " has an impossible shape"));
  }
  const ConstTensor flat(tensor.data, tensor.dtype, {count});
  return vector({.name = named.name, .tensor = flat, .written = named.written}, dtypes, count);
}

abi::Field TensorChecker::one_element(const Named& named, DTypes dtypes) {
  const bool good = named.tensor.rank == 1 ? check(named, dtypes, {1}) : check(named, dtypes, {});
  return good ? make_field(named.tensor, 0, 0) : abi::Field{};
}

void TensorChecker::forbid_overlap(const Named& written, const Named& other) {
  for (const Named* named : {&written, &other}) {
    if (!ok() || !named->tensor.present() || named->tensor.data == nullptr ||
        is_empty(named->tensor))
      return;
  }
  const auto [begin, end] = byte_range(written.tensor);
  const auto [other_begin, other_end] = byte_range(other.tensor);
  if (begin < other_end && other_begin < end) fail(invalid(written.name, " overlaps ", other.name));
}

}  // namespace grpojit::op
