// A row's entries are the few columns that are treated one by one: its target, its support and its
// score ids. These are the arguments of the kernels that work on them.
#pragma once

#include "templates/head/abi/rows.h"

namespace grpojit::abi {

inline constexpr int kWholeVocabulary = 0x7fffffff;  // As in the public header.

struct IdLists {
  ListField ids;
  Field offsets;  // Only if the ids are flat.
  int width = 0;  // K; if the ids are flat, how many there are in all.
};

// Where a row's entries lie in the arrays of `Entries`.
struct EntryRange {
  int begin;
  int count;
  bool bad_support;
  bool is_sparse;            // Its gradients are sums over its entries, and no GEMM's.
  bool has_sparse_gradient;  // Once it is differentiated.
};

// A row's entries are distinct, and sorted by column.
struct Entries {
  int* offsets_ok;  // Whether the offsets of the flat lists can be trusted.
  EntryRange* ranges;
  bool* is_whole;    // For each token, whether its support is the whole vocabulary.
  u32* keys;         // Twice the column, plus 1 if it is only a score id.
  float* logits;     // After the bias, and before the cap.
  float* gradients;  // Of the loss, by those logits.
  u64* score_order;  // Each row's score ids, sorted: the column above the place in the list.
};

// The entries that have a gradient, sorted by column and then by token.
struct EntriesByColumn {
  int* counts;  // One for each column, and then the total. They start at 0.
  int* starts;
  u64* items;  // The token above the gradient's bits.
};

struct EntryArgs {
  Batch batch;  // Under a support, its statistics are the support's.
  RowStatistics* dense_statistics;
  RowList rows;
  Entries entries;
  EntriesByColumn by_column;
  IdLists support;
  IdLists scored;
  ListField score_logprobs;
  ListField
      score_sums;  // Of a shard: its terms of the score log-probs, then their sums over ranks.
  ListField grad_score_logprobs;
  TokenOutputs outputs;
  i64* status;
  Transform transform;

  Field input;  // The hidden states; or the logits, or their gradient.
  Field weight;
  Field bias;
  Field grad_hidden;
  Field grad_weight;
  Field grad_bias;
  const float* row_scales;  // What each row of a logit gradient still lacks. Optional.

  int vocab;         // Of the whole.
  int first_id;      // Of the shard.
  int first_column;  // Of the slab.
  int columns;       // Of the shard, or of the slab.
  int hidden;
  int sparse_entries;  // The most that a sparse row has; 0 if no row is sparse.
  bool has_support;
  bool reads_dense_rows;    // Whether the logits of the other rows are read from a GEMM's.
  bool vocabulary_entropy;  // Otherwise the entropy is over the support.
  bool softcap;
  bool scaled_anchors;  // Of the dense statistics; see `RowStatistics`.
};

struct DenseRowArgs {
  RowList rows;
  const EntryRange* ranges;
  int* tokens;  // Receives those of `rows` that are not sparse.
  int* bounds;
};

inline constexpr int kEntryThreads = 128;
// A row's dot products are shared among this many blocks, so that a long row does not hold up the
// end of the kernel.
inline constexpr int kBlocksPerDotRow = 4;
// A block of a sparse gradient takes this many columns of the hidden size.
inline constexpr int kSparseBlockColumns = 1024;

}  // namespace grpojit::abi
