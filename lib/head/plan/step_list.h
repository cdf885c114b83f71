// Writes a plan's values and steps, and keeps track of the rows and columns that a step works on.
#pragma once

#include "lib/head/plan/schedule.h"
#include "lib/head/run/steps.h"

// The action that calls a function of `Steps`.
#define GRPOJIT_ACTION(function)                                                    \
  op::Action {                                                                      \
    #function, [](op::Queue& queue) { function(static_cast<head::Steps&>(queue)); } \
  }

namespace grpojit::head {

// The names of the values that hold scores.
inline constexpr std::string_view kChunkValue = "a chunk's scores";
inline constexpr std::string_view kKeptValue = "the kept scores";
inline constexpr std::string_view kSlabValue = "a slab";

// A use of no value is left out, so a step may list what only some plans have.
using Uses = std::initializer_list<op::Use>;

class StepList {
 public:
  StepList(const Choices& choices, const jit::DeviceInfo& device);

  const Choices& choices;
  const Problem& problem;
  const Shape& shape;
  const Schedule& schedule;
  const jit::DeviceInfo& device;
  const Route route;  // Of the GEMMs.
  const Saved held;   // By the state that a backward starts from.
  const Layout layout;
  // The weight gradient, as a matrix with a row for each id. It is absent unless it may be
  // borrowed.
  const op::Region weight_gradient;

  // The most rows, and the columns, of the steps that are added next.
  int rows;
  Slab slab;
  // Whether some step zeroes the hidden gradient of the rows that no GEMM writes.
  bool clears_inactive_rows = false;

  // It gives `op::kNoValue` for an absent region.
  int define(std::string_view name, const op::Region& region,
             op::Lifetime lifetime = op::kTemporary);
  // The same for a region that may lie in the saved state.
  int define_saved(std::string_view name, const op::Region& region, bool is_filled);
  // The rows of the weight gradient that belong to `columns`.
  int define_weight_gradient(Slab columns);

  void add(op::Action action, Uses uses = {});
  // `action` repeats the steps that `body` adds, over parts of at most `part` rows.
  void repeat_over_rows(op::Action action, int part, absl::FunctionRef<void()> body, Uses uses = {},
                        int count = 0);
  void repeat_over_slabs(Slab columns, int part, absl::FunctionRef<void()> body);

  op::Plan finish() &&;

 private:
  void repeat(op::Action action, Uses uses, Slab range, int part, absl::FunctionRef<void()> body);

  op::Plan plan_;
};

}  // namespace grpojit::head
