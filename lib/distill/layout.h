// How a call's rows and columns are cut, and where that puts each thing in memory.
#pragma once

#include "lib/distill/call.h"

namespace grpojit::distill {

// One pass over all the rows. Both sides' logits take four times the bytes of their gradient, so a
// chunk of the gradient is filled from several parts of the logits.
struct Pass {
  int part_rows = 0;
  int chunk_rows = 0;
  int columns = 0;
  int weight_columns = 0;  // The first of those, whose weight gradient it computes.
  // Whether `grad_weight` holds its own sums: see templates/distill/weight_sums.h.
  bool packs_sums = false;
};

struct Schedule {
  Pass whole;  // Over every column.
  // Where the sums of the weight gradient do not all fit, its other columns follow in slabs,
  // whose logits are computed again.
  Pass slab;
  bool has_saved_gradient = false;  // Whether a forward saves it, or a backward uses it.
  size_t scratch_bytes = jit::kProductScratchBytes;
};

// What lasts for a whole call.
struct Tables {
  abi::Batch batch;
  abi::RowResults results;
  abi::ShardSums* shard_sums;
  float* scales;  // By live row.
  float* biases[abi::kSides];
  float* bias_sums;
  abi::Field partial_grad_hidden;  // This rank's term.
  char* scratch;
};

Tables take_tables(const Request& request, const Schedule& schedule, op::Arena& workspace,
                   op::Arena& saved);

// The roles of a step's values.
enum Role : uint8_t {
  kInputs,
  kTeacherInputs,
  kLogits,
  kTeacherLogits,
  kGradient,
  kLogprobGradient,
  kScaledInputs,
  kHiddenSums,
  kWeightSums,
  kWeightTerms,
  kRoles
};

using Buffers = std::array<op::Region, kRoles>;

struct Layout {
  op::Region tables[2];  // In the workspace and in the saved state.
  Buffers whole;
  Buffers slab;
  std::array<size_t, op::kSpaces> bytes{};
};

Layout lay_out(const Request& request, const Target& target, const Schedule& schedule);

}  // namespace grpojit::distill
