// Checks a call's tensors against what is wanted, and turns them into fields.
#pragma once

#include <initializer_list>
#include <span>
#include <string>

#include "lib/op/descriptor.h"

namespace grpojit::op {

std::string format_shape(std::span<const int64_t> shape);

struct Named {
  const char* name;
  const ConstTensor& tensor;
  bool written = false;
};

struct BatchShape {
  int tokens = 0;
  int sequences = 0;
  int longest = 0;  // No sequence has more positions.
};

// Keeps the first error. After one, and for an absent tensor, its functions give an empty field.
class TensorChecker {
 public:
  TensorChecker(const Arguments& args, Purpose purpose) : args(args), purpose_(purpose) {}

  const Arguments& args;

  Named named(tensor::Id id) const {
    return {.name = kTensors[id].name,
            .tensor = args[id],
            .written = kTensors[id].role == Role::kOutput};
  }
  // For a tensor that the table has as other operations read it.
  Named written(tensor::Id id) const { return {kTensors[id].name, args[id], true}; }

  const absl::Status& status() const { return status_; }
  bool ok() const { return status_.ok(); }
  void fail(const absl::Status& error) {
    if (!error.ok()) status_.Update(error);
  }
  void fail_shape(const Named& named, const std::string& wanted);
  void require(const Named& named);

  // Takes the batch's shape from `rows`, which is [B, T, columns] or [N, columns].
  void set_batch(const Named& rows, const char* columns_name, const Named& offsets,
                 int64_t max_seqlen);
  const BatchShape& shape() const { return shape_; }
  bool has_token_shape(const ConstTensor& tensor) const;

  abi::Field per_token(const Named& named, DTypes dtypes);
  // Also takes [B] and [B, 1]. In the packed layout, [N] wins where N equals B.
  abi::Field per_token_or_sequence(const Named& named, DTypes dtypes);
  abi::Field token_rows(const Named& named, DTypes dtypes, int64_t columns);
  // [B, T, `length`] with any strides, or [`length`] if it is `flat`.
  abi::ListField token_lists(const Named& named, DTypes dtypes, bool flat, int64_t length);
  abi::Field matrix(const Named& named, DTypes dtypes, int64_t rows, int64_t columns);
  // With a contiguous last axis. The first two axes are the field's sequence and position.
  abi::Field grid_of_rows(const Named& named, DTypes dtypes, int64_t first, int64_t second,
                          int64_t columns);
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
  bool check_closely(const Named& named, DTypes dtypes, std::initializer_list<int64_t> shape);
  bool has_token_rows(const Named& named, DTypes dtypes, int64_t columns);
  void check_memory(const Named& named);
  bool check_contiguous_rows(const Named& named);
  abi::Field token_field(const ConstTensor& tensor) const;

  Purpose purpose_;
  absl::Status status_;
  BatchShape shape_;
  bool flat_ = false;
};

}  // namespace grpojit::op
