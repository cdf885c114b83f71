// Where the lean routes put their slabs. The planner only counts on the workspace. But until it is
// written, the weight gradient is free memory too, and is often several times the limit. Borrowing
// it gives wide slabs, and can save a GEMM.
#pragma once

#include <optional>

#include "lib/head/products.h"

namespace grpojit::head {

// What a sweep over all rows at once keeps from slab to slab.
struct SweepBuffers {
  abi::Field inputs;
  abi::Field scaled_inputs;
  abi::Field hidden_sums;
  abi::RowGradient* row_gradients = nullptr;
};

class LeanMemory {
 public:
  LeanMemory(const Steps& steps, int rows);

  // Empty if not all rows fit at once.
  const std::optional<SweepBuffers>& sweep() const { return sweep_; }
  // The weight gradient's rows from this one on hold parts of `sweep()`, and so are written after
  // it.
  int lent_from() const { return lent_from_; }

  // Aligned like a workspace. It has no bytes if it cannot be borrowed.
  Buffer whole_weight_gradient() const;

  // Adds memory that slabs may use, in place of the workspace's if it is larger.
  void offer(const abi::Field& matrix, int matrix_rows);

  struct Placed {
    Slab slab;
    abi::Field scores;
  };
  // The widest slab that starts at column `first` and ends by `end`. The weight gradient's first
  // `written` rows are taken, and so are the slab's own if it `writes` them.
  Placed place(int first, int end, int written, bool writes) const;
  // The same within the weight gradient alone. Empty if no slab fits there.
  std::optional<Placed> borrow(int first, int end, int written, bool writes) const;

 private:
  int columns_in(size_t bytes, size_t more_for_each_column = 0) const;
  int64_t pitch_of(int columns) const;
  void spread_sweep(const Steps& steps);

  int64_t rows_;
  abi::Element score_;
  Buffer own_;
  abi::Field weight_gradient_;  // With no data if it cannot be borrowed.
  int vocab_;
  int lent_from_;
  std::optional<SweepBuffers> sweep_;
};

}  // namespace grpojit::head
