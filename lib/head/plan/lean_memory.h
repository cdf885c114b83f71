// Where the lean routes put their slabs. The schedule counts only on the workspace. But until it is
// written, the weight gradient is free memory too, and is often several times the limit. Borrowing
// it gives wide slabs, and can save a GEMM.
#pragma once

#include <optional>

#include "lib/head/plan/step_list.h"

namespace grpojit::head {

class LeanMemory {
 public:
  explicit LeanMemory(const StepList& list);

  // What a sweep over all rows at once keeps from slab to slab. Empty if they do not fit.
  const std::optional<SlabLayout>& sweep() const { return sweep_; }
  // The weight gradient's rows from this one on hold parts of `sweep()`, and so are written after
  // it.
  int lent_from() const { return lent_from_; }

  // It has no bytes if it cannot be borrowed.
  op::Region whole_weight_gradient() const;

  // Adds memory that slabs may use, in place of the workspace's if it is larger.
  void offer(const op::Region& room);

  // The widest slab of up to `columns`. The weight gradient's first `written` rows are taken, and
  // if the slab `writes` its own rows, so are those.
  op::Region place(int columns, int written, bool writes) const;
  // The same within the weight gradient alone. It has no columns if no slab fits there.
  op::Region borrow(int columns, int written, bool writes) const;

 private:
  int columns_in(int64_t bytes, int64_t more_for_each_column = 0) const;
  op::Region slab_at(op::Space space, int64_t offset, int columns) const;
  int64_t start_of_row(int row) const { return gradient_.offset + row * gradient_.pitch; }
  void spread_sweep(const Layout& layout);

  int64_t rows_;
  abi::Element score_;
  op::Region gradient_;
  op::Region own_;  // The room for slabs outside the weight gradient.
  int lent_from_;
  std::optional<SlabLayout> sweep_;
};

}  // namespace grpojit::head
