#include "lib/head/plan/lean_memory.h"

#include <algorithm>

namespace grpojit::head {
namespace {

constexpr int kSlabUnit = abi::kScoreBlockColumns;
// A narrower slab spends much of its time adding to the hidden gradient's sums.
constexpr int kGoodSlabColumns = 2048;
// The lent rows' logits are computed once more, so beyond this share nothing is gained.
constexpr double kMostLentShare = 0.85;

int64_t aligned_below(int64_t offset) { return offset & -static_cast<int64_t>(kBufferAlignment); }

}  // namespace

LeanMemory::LeanMemory(const StepList& list)
    : rows_(list.shape.tokens),
      score_(list.layout.slab.scores.element),
      gradient_(list.weight_gradient),
      own_(list.layout.slab.scores),
      lent_from_(list.problem.vocab) {
  if (rows_ <= list.schedule.slab_rows) {
    sweep_ = list.layout.slab;
  } else if (gradient_.pitch != 0) {
    spread_sweep(list.layout);
  }
}

// Cuts the workspace up anew, and takes what does not fit from the end of the weight gradient.
void LeanMemory::spread_sweep(const Layout& layout) {
  const int64_t for_slabs = rows_ * kGoodSlabColumns * abi::element_bytes(score_);
  const int64_t end = aligned_below(start_of_row(lent_from_));
  int64_t lent = 0;
  own_ = layout.slab_room;
  const auto with_all_rows = [&](op::Region region) {
    region.rows = rows_;
    const auto bytes = abi::round_up<int64_t>(region.bytes(), kBufferAlignment);
    if (bytes == 0) return region;
    if (own_.bytes() >= bytes + for_slabs) {
      own_.rows -= bytes;
      region.offset = own_.offset + own_.bytes();
    } else {
      lent += bytes;
      region.space = op::kLentOutput;
      region.offset = end - lent;
    }
    return region;
  };
  SlabLayout sweep{.hidden_sums = with_all_rows(layout.slab.hidden_sums)};
  sweep.inputs = with_all_rows(layout.slab.inputs);
  sweep.scaled_inputs = with_all_rows(layout.slab.scaled_inputs);
  sweep.row_gradients = with_all_rows(layout.slab.row_gradients);
  const int64_t unlent = end - lent - gradient_.offset;
  if (static_cast<double>(lent) > kMostLentShare * static_cast<double>(gradient_.bytes()) ||
      (lent > 0 && unlent < 0) || columns_in(own_.bytes()) < kSlabUnit)
    return;
  if (lent > 0) lent_from_ = static_cast<int>(unlent / gradient_.pitch) / kSlabUnit * kSlabUnit;
  sweep_ = sweep;
}

op::Region LeanMemory::whole_weight_gradient() const {
  constexpr auto kAlignment = static_cast<int64_t>(kBufferAlignment);
  return {.space = op::kLentOutput,
          .offset = abi::round_up(gradient_.offset, kAlignment),
          .rows = std::max<int64_t>(gradient_.bytes() - kAlignment, 0),
          .pitch = 1};
}

void LeanMemory::offer(const op::Region& room) {
  if (room.bytes() > own_.bytes()) own_ = room;
}

int LeanMemory::columns_in(int64_t bytes, int64_t more_for_each_column) const {
  // With no rows, a slab of any width takes no memory.
  if (rows_ == 0) return kMaxColumns;
  const int64_t columns = bytes / (rows_ * abi::element_bytes(score_) + more_for_each_column);
  return static_cast<int>(std::min(columns, kMaxColumns)) / abi::kBoxSide * abi::kBoxSide;
}

op::Region LeanMemory::slab_at(op::Space space, int64_t offset, int columns) const {
  const int64_t pitch = abi::round_up<int64_t>(columns, abi::kBoxSide) * abi::element_bytes(score_);
  return {space, offset, rows_, columns, pitch, score_};
}

op::Region LeanMemory::borrow(int columns, int written, bool writes) const {
  const int64_t free =
      (lent_from_ - written) * gradient_.pitch - static_cast<int64_t>(kBufferAlignment);
  if (free <= 0 || rows_ == 0) return {};
  columns =
      std::min(columns_in(free, writes ? gradient_.pitch : 0) / kSlabUnit * kSlabUnit, columns);
  op::Region slab = slab_at(op::kLentOutput, 0, columns);
  slab.offset = aligned_below(start_of_row(lent_from_) - slab.bytes());
  return slab;
}

op::Region LeanMemory::place(int columns, int written, bool writes) const {
  // Slabs start on whole blocks, as a fused GEMM's bias is padded to those.
  const int room = columns_in(own_.bytes());
  const int own = room >= columns ? columns : room / kSlabUnit * kSlabUnit;
  const op::Region borrowed = borrow(columns, written, writes);
  return borrowed.columns > own ? borrowed : slab_at(own_.space, own_.offset, own);
}

}  // namespace grpojit::head
