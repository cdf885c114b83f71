// The arguments and sizes of the tensor-core products and of the row kernels around them.
#pragma once

#include "templates/head/abi/extras.h"

namespace grpojit::abi {

// Sums are taken over fixed blocks of columns, so that the bits depend on nothing else.
inline constexpr int kScoreBlockColumns = 256;

// A row's target, and the whole number that its base-2 exponents are measured from.
struct alignas(16) RowAnchor {
  int target;
  float anchor;
  float target_logit;  // After the bias and the cap.
  float exponent;      // The transform's, at the row's temperature.
};

// Over one block of a row, less the target, with v = y k - anchor: the sums of 2^v and v 2^v.
struct alignas(16) BlockSums {
  float anchor;
  float sum;
  float weighted;
  float maximum;  // Of y.
};

// With v = log2 p, a logit's gradient is 2^v (constant + linear v), before the cap's slope.
struct alignas(16) RowGradient {
  int target;
  float at_target;
  float constant;
  float linear;
  float anchor;
  float log2_sum;
  float exponent;
};

// When a gradient product writes its destination instead of the fp32 partial sums.
enum class Finish : int { kNever, kAlways, kOnLastChunk };

struct ProductArgs : GemmArgs {
  // Compilers differ in whether they put a member in the padding at the end of a base.
  alignas(GemmArgs) RowList rows;
  int columns;  // Of the vocabulary, or of the slab.
  int first_column;
  int hidden;
  bool store;          // Whether `out` is in use.
  int stored_columns;  // Of the scores.

  Transform transform;
  const float* bias;  // Padded to whole blocks.
  const RowAnchor* anchors;
  BlockSums* sums;            // [blocks, rows.limit].
  BlockExtras* block_extras;  // Laid out like `sums`.
  RowExtras* extras;          // By token.
  const RowGradient* gradients;

  const Token* tokens;
  const float* row_scales;
  Field destination;
  RowList chunk;
  bool has_partial_out;
  bool first_chunk;
  Finish finish;

  // Under `gradient_tolerance`.
  const int* enabled;  // If given, a gradient GEMM does nothing unless this is above 0.
  const int* cuts;     // Where k ends, for each band of the result's rows.
  int band_rows;
  const int* row_ids;  // Where each row of the weight gradient goes.
};

struct ScoreRowArgs {
  Batch batch;
  RowList rows;
  Field hidden_states;
  Field inputs;  // Receives the gathered hidden states.
  Field weight;
  Field scores;  // Optional in the forward.
  const float* bias;
  RowAnchor* anchors;
  const BlockSums* sums;
  const BlockExtras* block_extras;
  RowExtras* extras;
  RowGradient* gradients;
  float* row_scales;
  float* best_others;  // With the scores: for each token, its largest but the target's, unrounded.
  SplitRoom split;
  Transform transform;
  TokenOutputs outputs;
  int vocab;
  int whole_vocab;
  int stored_columns;  // Of `scores`.
  int hidden;
  bool sharded;

  // For `pack_rows`, whose `rows` are those of `chunk` that have a gradient.
  RowList chunk;
  const int* source_rows;
  Field grad_hidden;  // Optional.
  int pad_multiple;   // As in `MatrixArgs`.
  bool pads;
  bool always_rewrites;
};

inline constexpr int kScoreRowThreads = 256;
inline constexpr int kScoreRowsPerBlock = 8;

}  // namespace grpojit::abi
