// Where everything lies in the workspace and the saved state. The same functions size them.
#pragma once

#include "lib/head/request.h"
#include "lib/head/routes.h"
#include "lib/op/arena.h"
#include "templates/head/abi/entries.h"
#include "templates/head/abi/product.h"
#include "templates/head/abi/shards.h"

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

// The arrays that last for the whole call, at the start of the workspace and of the saved state.
struct Tables {
  abi::Batch batch{};
  // Over the whole vocabulary. Without a support, they are the batch's own.
  abi::RowStatistics* dense_statistics = nullptr;
  abi::ShardShare* shares = nullptr;
  abi::Field partial_grad_hidden;    // This rank's, in fp32.
  abi::Field saved_hidden_gradient;  // For an upstream gradient of 1, in fp32.
  abi::Entries entries{};
  abi::EntriesByColumn entries_by_column{};
  int* dense_rows = nullptr;
  float* score_sums = nullptr;
  char* own = nullptr;  // The operation's `own_bytes`.
  abi::RowExtras* extras = nullptr;
  abi::RowExtras* extra_shares = nullptr;
  void* product_scratch = nullptr;
  float* bias = nullptr;
  float* bias_sums = nullptr;
  abi::Selection selection{};

  // The batch as the dense kernels see it.
  abi::Batch dense_batch() const {
    abi::Batch dense = batch;
    dense.statistics = dense_statistics;
    return dense;
  }
};

Tables take_tables(const Problem& problem, const Target& target, const Shape& shape,
                   const Schedule& schedule, op::Arena& workspace, op::Arena& saved);

// What a chunk of rows needs for its first GEMM and, unless the route is lean, for the other two.
struct ChunkLayout {
  op::Region chunk_starts;
  op::Region inputs;  // The gathered hidden states.
  op::Region scores;  // The fp32 logits, or the fused route's exponentials.
  op::Region best_others;
  op::Region anchors;
  op::Region block_extras;
  op::Region block_sums;
  op::Region split_sums;
  op::Region split_arrivals;
  op::Region hidden_sums;
  op::Region weight_sums;  // Only if the caller's gradient cannot hold the sums itself.
  op::Region stairs;
};

// What a lean backward needs. It reuses the memory of the forward's chunk.
struct SlabLayout {
  op::Region inputs;
  op::Region scaled_inputs;  // Only if rows are normalised.
  op::Region scores;
  op::Region row_gradients;
  op::Region hidden_sums;
  op::Region weight_sums;
};

struct Layout {
  op::Region tables[2];  // By space.
  op::Region kept;       // A lean route's own memory for the scores that its forward keeps.
  ChunkLayout chunk;
  SlabLayout slab;
  op::Region slab_room;  // All the memory that `slab` may take.
  size_t workspace_bytes = 0;
  size_t saved_bytes = 0;
};

// The sizes never shrink as the shape or the schedule grows.
Layout lay_out(const Problem& problem, const Target& target, const Shape& shape,
               const Schedule& schedule);

// A chunk's own part of that, in other memory.
ChunkLayout lay_out_chunk(const Problem& problem, const Target& target, const Shape& shape,
                          const Schedule& schedule, op::Arena& workspace, op::Arena& saved);

// The bytes of a row of the scores that a lean route keeps.
inline int64_t kept_row_bytes(int columns) { return columns * size_of(DType::kBFloat16); }

// Whether chunks are cut between sequences, by the device.
bool cuts_between_sequences(const Problem& problem, const Shape& shape, const Schedule& schedule);

// The most chunks that a call can need; at least 1.
int chunk_count(const Problem& problem, const Shape& shape, const Schedule& schedule);

}  // namespace grpojit::head
