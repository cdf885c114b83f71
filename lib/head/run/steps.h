// One run of a head's plan: what its steps share, and the loops over rows and columns.
#pragma once

#include "lib/gemm/tiles.h"
#include "lib/head/call.h"
#include "lib/head/kernels.h"
#include "lib/head/plan/schedule.h"

namespace grpojit::head {

// The roles of a step's values.
enum Role : uint8_t {
  // These have a row for each token of the step.
  kAnchors,
  kBlockSums,
  kBlockExtras,
  kBestOthers,
  kRowGradients,
  kScores,
  // So do these, and H columns.
  kInputs,
  kScaledInputs,
  kHiddenSums,
  // These have a row for each id of the step's slab, and H columns.
  kWeightSums,
  kWeightGradient,
  // These have sizes of their own.
  kSplitSums,
  kSplitArrivals,
  kChunkStarts,
  kStairs,
  kRoles
};
static_assert(kRoles <= op::kMostRoles);

// Columns of the vocabulary.
struct Slab {
  int first = 0;
  int columns = 0;
};

// Where a product stands among those that add up to one gradient.
struct Turn {
  bool first = true;
  bool last = true;
};

class Steps : public op::Queue {
 public:
  explicit Steps(const op::Run& run);

  const Call& call;
  const Choices& choices;
  const Problem& problem;
  const Schedule& schedule;
  const Route route;  // Of the GEMMs.
  // Whether any GEMM is the matrix library's, and so needs its sizes on the host.
  const bool uses_library;
  const Tables tables;
  // Where the kernels write it: the caller's tensor, the saved state, or a buffer that the ranks
  // will sum.
  const abi::Field grad_input;

  // What a step works on. A list's `limit` is the most rows that it can have, as far as the host
  // knows.
  abi::RowList chunk;  // Live tokens, in their order.
  abi::RowList rows;   // Those of the chunk that the next GEMM takes.
  Turn turn;           // Of the rows.
  Slab slab;

  int hidden_columns = 0;       // That the rows' hidden gradient has summed so far.
  bool has_work_tally = false;  // Whether the summary counts the work that this call left out.
  // Set by a chunk's staircase. Where only the device knows whether that has done the GEMMs, the
  // exact ones run only if `exact_enabled` points to a number above 0.
  bool staircase_is_done = false;
  const int* exact_enabled = nullptr;

  abi::RowList live_rows() const;
  // The same rows, with a limit as near their count as the GEMMs need it.
  abi::RowList narrow(const abi::RowList& list);
  std::vector<int> read_back(const int* numbers, int count);
  // Of the current slab, in the sum of the hidden gradient.
  Turn next_hidden_turn();

  // Under a support, the dense kernels' log-probs and entropy are not the call's.
  abi::TokenOutputs dense_outputs() const {
    return problem.support ? abi::TokenOutputs{} : call.outputs();
  }
  // On the portable routes the gradient replaces the start of each row of fp32 logits.
  abi::Field logit_gradient() const;
  jit::Matrix weight_slab() const;

  // Takes this rank's statistics in `batch` to the whole vocabulary's.
  void merge_shards(const abi::Batch& batch, const abi::TokenOutputs& outputs, bool scaled_anchors);
  void all_reduce(void* floats, size_t count);

  abi::RowArgs row_args(const abi::Field& logits, const abi::Field& gradient) const;
  void launch_rows(const op::Kernel<abi::RowArgs>& kernel, abi::RowArgs args, int count);

  abi::MatrixArgs matrix_args(const abi::RowList& list, const abi::Field& source,
                              const abi::Field& destination, int columns) const;
  // The rows' hidden states, into a matrix. With `scales`, each is multiplied by its own.
  void gather(const abi::RowList& list, const abi::Field& destination,
              const float* scales = nullptr);
  const float* row_scales() const { return tables.selection.scales + rows.skip; }
  // As `abi::MatrixArgs` has it: a wgmma product stops at the end of the last box, and the matrix
  // library reads every row.
  int pad_multiple() const { return uses_library ? 0 : abi::kBoxSide; }
  // An empty source stands for zeros.
  void convert(const abi::Field& source, const abi::Field& destination, int count, int columns,
               bool add = false);
};

void sum_over_ranks(op::Queue& queue, const Shard& shard, void* floats, size_t count);

// One product's share of the current slab of the weight gradient.
struct WeightShare {
  abi::Field destination;
  abi::Field sums;  // In fp32. It is the destination, if that is fp32.
  bool add = false;
};

WeightShare weight_share(const Steps& steps);

// The loops. Each runs at least once, since even no rows have a gradient to write.
void for_each_slab(Steps& steps);
void for_each_part(Steps& steps);                // Of the current rows.
void for_each_chunk(Steps& steps);               // Of the live rows.
void for_each_forward_chunk(Steps& steps);       // Of those that the first GEMM must take.
void for_each_chunk_of_sequences(Steps& steps);  // The device cuts them.

using gemm::matrix_of;

inline abi::Field floats_at(float* data) { return {.data = reinterpret_cast<char*>(data)}; }

inline abi::Field from_row(abi::Field field, int row) {
  field.data = field.row(row);
  return field;
}

inline abi::Field from_column(abi::Field field, int column) {
  field.data += int64_t{column} * abi::element_bytes(field.element);
  return field;
}

}  // namespace grpojit::head
