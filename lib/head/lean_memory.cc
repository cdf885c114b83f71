#include "lib/head/lean_memory.h"

#include <algorithm>

namespace grpojit::head {
namespace {

constexpr int kSlabUnit = abi::kScoreBlockColumns;
// A narrower slab spends much of its time adding to the hidden gradient's sums.
constexpr int kGoodSlabColumns = 2048;
// The lent rows' logits are computed once more, so beyond this share nothing is gained.
constexpr double kMostLentShare = 0.85;

char* aligned_below(char* address) {
  return address - reinterpret_cast<uintptr_t>(address) % kBufferAlignment;
}

}  // namespace

LeanMemory::LeanMemory(const Steps& steps, int rows)
    : rows_(std::max(rows, 1)),
      score_(steps.buffers.backward_scores.element),
      vocab_(steps.problem.vocab),
      lent_from_(vocab_) {
  const Buffers& buffers = steps.buffers;
  const abi::Field& gradient = steps.call[tensor::kGradWeight];
  // What lies between the rows of a strided gradient is someone else's.
  const bool dense = gradient.position_stride ==
                     int64_t{steps.problem.hidden} * abi::element_bytes(gradient.element);
  if (dense && !steps.call.accumulate) weight_gradient_ = gradient;
  if (rows > steps.schedule.slab_rows) {
    if (weight_gradient_.data != nullptr) spread_sweep(steps);
    return;
  }
  offer(buffers.backward_scores, steps.schedule.slab_rows);
  sweep_ = {.inputs = buffers.backward_inputs,
            .scaled_inputs = buffers.scaled_inputs,
            .hidden_sums = buffers.hidden_sums,
            .row_gradients = buffers.row_gradients};
}

// Cuts the workspace up anew, and takes what does not fit from the end of the weight gradient.
void LeanMemory::spread_sweep(const Steps& steps) {
  const Buffers& buffers = steps.buffers;
  const int64_t row_bytes = weight_gradient_.position_stride;
  const size_t for_slabs = rows_ * kGoodSlabColumns * abi::element_bytes(score_);
  own_ = buffers.lean_backward;
  const auto most_lent =
      static_cast<size_t>(kMostLentShare * static_cast<double>(row_bytes * lent_from_));
  char* const end = aligned_below(weight_gradient_.row(lent_from_));
  size_t lent = 0;
  const auto take = [&](size_t bytes) -> char* {
    bytes = abi::round_up(bytes, kBufferAlignment);
    if (own_.bytes >= bytes + for_slabs)
      return static_cast<char*>(own_.data) + (own_.bytes -= bytes);
    lent += bytes;
    return lent <= most_lent ? end - lent : nullptr;
  };
  const auto like = [&](abi::Field matrix) {
    if (matrix.data != nullptr) matrix.data = take(rows_ * matrix.position_stride);
    return matrix;
  };
  SweepBuffers sweep{.hidden_sums = like(buffers.hidden_sums)};
  sweep.scaled_inputs = sweep.inputs = like(buffers.backward_inputs);
  if (buffers.scaled_inputs.data != buffers.backward_inputs.data)
    sweep.scaled_inputs = like(buffers.scaled_inputs);
  if (buffers.row_gradients != nullptr)
    sweep.row_gradients =
        reinterpret_cast<abi::RowGradient*>(take(rows_ * sizeof(abi::RowGradient)));
  const int64_t unlent = (end - weight_gradient_.data - static_cast<int64_t>(lent)) / row_bytes;
  if (lent > most_lent || unlent < 0 || columns_in(own_.bytes) < kSlabUnit) return;
  if (lent > 0) lent_from_ = static_cast<int>(unlent) / kSlabUnit * kSlabUnit;
  sweep_ = sweep;
}

Buffer LeanMemory::whole_weight_gradient() const {
  const size_t bytes = weight_gradient_.position_stride * vocab_;
  if (weight_gradient_.data == nullptr || bytes < kBufferAlignment) return {};
  return {.data = aligned_below(weight_gradient_.data + kBufferAlignment - 1),
          .bytes = bytes - kBufferAlignment};
}

void LeanMemory::offer(const abi::Field& matrix, int matrix_rows) {
  const size_t bytes = matrix.position_stride * std::max(matrix_rows, 1);
  if (bytes > own_.bytes) own_ = {.data = matrix.data, .bytes = bytes};
}

int LeanMemory::columns_in(size_t bytes, size_t more_for_each_column) const {
  const size_t columns = bytes / (rows_ * abi::element_bytes(score_) + more_for_each_column);
  return static_cast<int>(std::min<size_t>(columns, kMaxColumns)) / abi::kBoxSide * abi::kBoxSide;
}

int64_t LeanMemory::pitch_of(int columns) const {
  return abi::round_up<int64_t>(columns, abi::kBoxSide) * abi::element_bytes(score_);
}

std::optional<LeanMemory::Placed> LeanMemory::borrow(int first, int end, int written,
                                                     bool writes) const {
  const int64_t row_bytes = weight_gradient_.position_stride;
  const int64_t free = (lent_from_ - written) * row_bytes - static_cast<int64_t>(kBufferAlignment);
  if (weight_gradient_.data == nullptr || free <= 0) return std::nullopt;
  const int columns =
      std::min(columns_in(free, writes ? row_bytes : 0) / kSlabUnit * kSlabUnit, end - first);
  if (columns == 0) return std::nullopt;
  char* data = aligned_below(weight_gradient_.row(lent_from_) - rows_ * pitch_of(columns));
  return Placed{.slab = {.first = first, .columns = columns},
                .scores = {.data = data, .position_stride = pitch_of(columns), .element = score_}};
}

LeanMemory::Placed LeanMemory::place(int first, int end, int written, bool writes) const {
  // Slabs start on whole blocks, as a fused GEMM's bias is padded to those.
  const int room = columns_in(own_.bytes);
  const int columns = room >= end - first ? end - first : room / kSlabUnit * kSlabUnit;
  const std::optional<Placed> borrowed = borrow(first, end, written, writes);
  if (borrowed && borrowed->slab.columns > columns) return *borrowed;
  return {.slab = {.first = first, .columns = columns},
          .scores = {.data = static_cast<char*>(own_.data),
                     .position_stride = pitch_of(columns),
                     .element = score_}};
}

}  // namespace grpojit::head
