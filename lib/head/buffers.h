// Where everything lies in the workspace and the saved state. The same function sizes them.
#pragma once

#include "lib/head/call.h"
#include "lib/jit/target.h"
#include "templates/abi/product.h"
#include "templates/abi/shards.h"
#include "templates/abi/staircase.h"

namespace grpojit::head {

// How a call is cut up.
struct Schedule {
  Route route = Route::kDirect;
  int chunk_rows = 0;  // Tokens that go through the first product together.
  // The lean routes' backward takes this many rows, and this many columns of the vocabulary.
  int slab_rows = 0;
  int slab_columns = 0;
  int kept_columns = 0;  // Of each row's scores, which a lean forward keeps for its backward.
  int split_tiles = 0;   // The room for the hidden gradient's split-K partial sums.
  size_t extra_scratch_bytes = 0;  // For the matrix library, beyond the least that it needs.
  // Under a support, a row with up to this many entries is sparse, and skips the gradient GEMMs.
  int sparse_entries = 0;
  bool staircase = false;  // Whether there is room to sort a chunk for `gradient_tolerance`.
};

struct Buffers {
  abi::Batch batch{};
  // Over the whole vocabulary. Without a support, they are the batch's own.
  abi::RowStatistics* dense_statistics = nullptr;
  abi::ShardShare* shares = nullptr;
  abi::Field hidden_term;  // This rank's term of the hidden gradient, in fp32.
  abi::Entries entries{};
  abi::EntriesByColumn entries_by_column{};
  int* dense_rows = nullptr;
  float* score_sums = nullptr;
  abi::RowExtras* extras = nullptr;
  abi::RowExtras* extra_shares = nullptr;
  int* chunk_starts = nullptr;
  abi::Selection selection{};
  float* bias = nullptr;
  float* bias_sums = nullptr;
  void* product_scratch = nullptr;
  abi::SampleRoom sampler{};

  // For a chunk.
  abi::Field inputs;
  abi::Field scores;     // The fp32 logits, or the fused route's exponentials.
  int kept_columns = 0;  // That `scores` has.
  abi::RowAnchor* anchors = nullptr;
  abi::BlockSums* sums = nullptr;
  abi::BlockExtras* block_extras = nullptr;
  float* best_others = nullptr;

  // For the gradient products. On the lean routes these reuse the chunk's memory, and on the
  // others the first three are its `inputs` and `scores`.
  abi::Field backward_inputs;
  abi::Field scaled_inputs;
  abi::Field backward_scores;
  abi::RowGradient* row_gradients = nullptr;
  abi::Field hidden_sums;
  abi::SplitRoom split{};
  abi::Field weight_sums;            // Only if the caller's gradient cannot hold the sums itself.
  Buffer lean_backward;              // All that a lean route's slabs and sums take.
  abi::Field kept_room;              // A lean route's own memory for the scores that it keeps.
  abi::Field saved_hidden_gradient;  // For an upstream gradient of 1, in fp32.
  abi::StairRoom stairs{};

  size_t workspace_bytes = 0;
  size_t saved_bytes = 0;

  // The batch as the dense kernels see it.
  abi::Batch dense_batch() const {
    abi::Batch dense = batch;
    dense.statistics = dense_statistics;
    return dense;
  }
};

// The sizes never shrink as the shape or the schedule grows.
Buffers lay_out(const Problem& problem, const Target& target, const Shape& shape,
                const Schedule& schedule, void* workspace = nullptr, void* saved = nullptr);

// Points the buffers that last for only one chunk of this schedule at `memory`.
void move_chunk_buffers(const Problem& problem, const Target& target, const Shape& shape,
                        const Schedule& schedule, void* memory, Buffers& buffers);

// The scores that a lean route keeps, at `data`.
abi::Field kept_scores(char* data, int columns);

// Whether chunks are cut between sequences, by the device.
bool cuts_between_sequences(const Problem& problem, const Shape& shape, const Schedule& schedule);

// The most chunks that a call can need; at least 1.
int chunk_count(const Problem& problem, const Shape& shape, const Schedule& schedule);

// An fp16 logit gradient leaves out each row's scale, which the products apply in fp32.
bool normalises_rows(const Problem& problem, const Target& target);

}  // namespace grpojit::head
