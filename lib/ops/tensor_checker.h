// Checks a call's tensors against what is wanted, and turns them into fields.
#pragma once

#include <initializer_list>
#include <span>
#include <string>

#include "lib/head/call.h"

namespace grpojit::ops {

// A set of dtypes, one bit each.
using DTypes = uint32_t;
constexpr DTypes only(DType dtype) { return 1U << static_cast<int>(dtype); }
inline constexpr DTypes kModelFloats =
    only(DType::kFloat32) | only(DType::kBFloat16) | only(DType::kFloat16);
inline constexpr DTypes kFloats = kModelFloats | only(DType::kFloat64);
inline constexpr DTypes kIndices = only(DType::kInt32) | only(DType::kInt64);
inline constexpr DTypes kAnyDType = (only(DType::kInt64) << 1) - 1;

std::string format_shape(std::span<const int64_t> shape);

struct Named {
  const char* name;
  ConstTensor tensor;
  bool written = false;
};

inline Named input(const char* name, const ConstTensor& tensor) { return {name, tensor, false}; }
inline Named output(const char* name, const Tensor& tensor) { return {name, tensor, true}; }

// Keeps the first error. After one, and for an absent tensor, its functions give an empty field.
class TensorChecker {
 public:
  explicit TensorChecker(Purpose purpose) : purpose_(purpose) {}

  const absl::Status& status() const { return status_; }
  bool ok() const { return status_.ok(); }
  void fail(const absl::Status& error) { status_.Update(error); }
  void fail_shape(const Named& named, const std::string& wanted);
  void require(const Named& named);

  // Takes the batch's shape from `rows`, which is [B, T, columns] or [N, columns].
  void set_batch(const Named& rows, const char* columns_name, const Named& offsets,
                 int64_t max_seqlen);
  const Shape& shape() const { return shape_; }
  bool is_flat() const { return flat_; }

  abi::Field per_token(const Named& named, DTypes dtypes);
  // Also takes [B] and [B, 1]. In the packed layout, [N] wins where N equals B.
  abi::Field per_token_or_sequence(const Named& named, DTypes dtypes, bool* per_sequence = nullptr);
  abi::Field token_rows(const Named& named, DTypes dtypes, int64_t columns);
  abi::Field matrix(const Named& named, DTypes dtypes, int64_t rows, int64_t columns);
  abi::Field vector(const Named& named, DTypes dtypes, int64_t size);
  abi::Field contiguous_vector(const Named& named, DTypes dtypes, int64_t size);
  // Of any shape, with no gaps.
  abi::Field dense(const Named& named, DTypes dtypes, abi::i64& count);
  abi::Field one_element(const Named& named, DTypes dtypes);
  // The length of a tensor with one axis, which must lie in [least, kMaxTokens].
  int length_of(const Named& named, const char* wanted, int least);

  void forbid_overlap(const Named& written, const Named& other);

 private:
  bool check(const Named& named, DTypes dtypes, std::initializer_list<int64_t> shape);
  bool check_memory(const Named& named);
  bool check_contiguous_rows(const Named& named);
  abi::Field token_field(const ConstTensor& tensor) const;

  Purpose purpose_;
  absl::Status status_;
  Shape shape_;
  bool flat_ = false;
};

}  // namespace grpojit::ops
