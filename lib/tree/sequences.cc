#include "lib/tree/sequences.h"

#include <algorithm>

#include "lib/base/elements.h"
#include "lib/op/tensor_checker.h"
#include "lib/schema/names.h"

namespace grpojit::tree {
namespace {

std::span<const int64_t> axes_of(const ConstTensor& tensor) {
  return {tensor.shape.data(), static_cast<size_t>(std::clamp(tensor.rank, 0, kMaxRank))};
}

absl::Status wrong_shape(const char* name, const ConstTensor& tensor, const std::string& wanted) {
  if (tensor.rank > kMaxRank)
    return invalid(name, " has more than ", kMaxRank, " axes; wanted shape ", wanted);
  return invalid(name, " has shape ", op::format_shape(axes_of(tensor)), "; wanted ", wanted);
}

// Whether it is [rows, columns], or [columns] for a single row.
bool is_matrix_of(const ConstTensor& tensor, int64_t rows, int64_t columns) {
  if (tensor.rank == 1) return rows == 1 && tensor.shape[0] == columns;
  return tensor.rank == 2 && tensor.shape[0] == rows && tensor.shape[1] == columns;
}

// For a tensor that is absent, or whose shape has been checked.
absl::Status check_elements(const char* name, const ConstTensor& tensor, bool integers = true) {
  if (!tensor.present()) return absl::OkStatus();
  const DType least = integers ? DType::kUInt8 : DType::kFloat32;
  if (tensor.dtype < least || tensor.dtype > DType::kInt64) {
    return invalid(name, " has dtype ", name_of(tensor.dtype), "; wanted ",
                   integers ? "integers" : "numbers");
  }
  if (tensor.data == nullptr && std::ranges::count(axes_of(tensor), 0) == 0)
    return invalid(name, " has a null data pointer");
  return absl::OkStatus();
}

absl::Status check_cu_seqlens(const ConstTensor& tensor, int64_t total) {
  if (tensor.rank != 1 || tensor.shape[0] < 1 || tensor.shape[0] - 1 > kMaxCount)
    return wrong_shape("cu_seqlens", tensor, concat("[S + 1], with S from 0 to ", kMaxCount));
  GRPOJIT_RETURN_IF_ERROR(check_elements("cu_seqlens", tensor));
  const HostMatrix offsets(tensor);
  int64_t last = offsets.integer(0, 0);
  if (last != 0) return invalid("cu_seqlens starts at ", last, "; wanted 0");
  for (int64_t index = 1; index < tensor.shape[0]; ++index) {
    const int64_t next = offsets.integer(0, index);
    if (next < last) return invalid("cu_seqlens falls from ", last, " to ", next, " at ", index);
    last = next;
  }
  if (last != total)
    return invalid("cu_seqlens ends at ", last, ", but input_ids has ", total, " tokens");
  return absl::OkStatus();
}

}  // namespace

HostMatrix::HostMatrix(const ConstTensor& tensor) {
  if (!tensor.present()) return;
  present_ = true;
  data_ = static_cast<const char*>(tensor.data);
  dtype_ = tensor.dtype;
  row_stride_ = tensor.rank == 2 && tensor.shape[0] > 1 ? tensor.strides[0] : 0;
  stride_ = tensor.strides[tensor.rank - 1];
}

double HostMatrix::number(int64_t row, int64_t column) const {
  if (dtype_ >= DType::kBool) return static_cast<double>(integer(row, column));
  return read_element(data_ + (row * row_stride_ + column * stride_) * size_of(dtype_), dtype_);
}

absl::StatusOr<std::vector<int64_t>> running_loads(const MicroBatchLimits& limits,
                                                   std::span<const uint32_t> order) {
  std::vector<int64_t> sums(order.size() + 1);
  if (limits.max_load < 0) return invalid("max_load is ", limits.max_load, "; wanted 0 or more");
  if (!limits.loads.present()) {
    if (limits.max_load != 0) return invalid("max_load is given, but loads is missing");
    return sums;
  }
  if (limits.loads.rank != 1 || limits.loads.shape[0] != std::ssize(order))
    return wrong_shape("loads", limits.loads, concat("[", order.size(), "]"));
  GRPOJIT_RETURN_IF_ERROR(check_elements("loads", limits.loads));
  const HostMatrix loads(limits.loads);
  for (size_t place = 0; place < order.size(); ++place) {
    const int64_t load = loads.integer(0, order[place]);
    if (load < 0 || load > limits.max_load) {
      return invalid("sequence ", order[place], " has a load of ", load,
                     "; wanted 0 to max_load, which is ", limits.max_load);
    }
    if (__builtin_add_overflow(sums[place], load, &sums[place + 1]))
      return invalid("the sum of loads does not fit in 64 bits");
  }
  return sums;
}

absl::StatusOr<Sequences> Sequences::of(const TokenBatch& batch) {
  const auto& [ids, mask, positions, offsets] = batch;
  if (!ids.present()) return invalid("input_ids is missing");
  const int64_t rows = ids.rank == 2 ? ids.shape[0] : 1;
  const int64_t columns = ids.shape[ids.rank == 2 ? 1 : 0];
  if (offsets.present() && !is_matrix_of(ids, 1, columns))
    return wrong_shape("input_ids", ids, "[total] or [1, total], as cu_seqlens is given");
  if (!offsets.present() && ids.rank != 2)
    return wrong_shape("input_ids", ids, "[B, T], or [total] with cu_seqlens");
  if (std::min(rows, columns) < 0 || std::max(rows, columns) > kMaxCount ||
      rows * columns > kMaxCount)
    return wrong_shape("input_ids", ids, concat("from 0 to ", kMaxCount, " tokens"));

  const std::string like_ids = concat("that of input_ids, ", op::format_shape(axes_of(ids)));
  if (mask.present() && !is_matrix_of(mask, rows, columns))
    return wrong_shape("attention_mask", mask, like_ids);
  if (positions.present() && !is_matrix_of(positions, rows, columns) &&
      !is_matrix_of(positions, 1, columns))
    return wrong_shape("position_ids", positions, concat(like_ids, ", or one row of it"));
  GRPOJIT_RETURN_IF_ERROR(check_elements("input_ids", ids));
  GRPOJIT_RETURN_IF_ERROR(check_elements("attention_mask", mask, /*integers=*/false));
  GRPOJIT_RETURN_IF_ERROR(check_elements("position_ids", positions));
  if (offsets.present()) {
    GRPOJIT_RETURN_IF_ERROR(check_cu_seqlens(offsets, columns));
  }
  return Sequences{.count = offsets.present() ? offsets.shape[0] - 1 : rows,
                   .slots = rows * columns,
                   .columns = columns,
                   .ids = HostMatrix(ids),
                   .mask = HostMatrix(mask),
                   .positions = HostMatrix(positions),
                   .offsets = HostMatrix(offsets)};
}

}  // namespace grpojit::tree
