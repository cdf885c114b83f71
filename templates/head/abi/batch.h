// The per-token state of a call, and the arguments of the kernels that maintain it.
#pragma once

#include "templates/gemm/args.h"
#include "templates/head/abi/metrics.h"

namespace grpojit::abi {

inline constexpr int kMasked = -1;
// The target of a live token whose id is in another rank's shard. It is past every column.
inline constexpr int kForeign = 1 << 30;

struct alignas(16) Token {
  int target;  // The id's column, kMasked or kForeign.
  int sequence;
  int position;
  // Of its own, on top of the call's transform. NaN marks a live token that was refused.
  float inverse_temperature = 1;

  constexpr bool is_faulty() const { return inverse_temperature != inverse_temperature; }
  // A column that can be read in the target's place.
  constexpr int readable_target() const { return target == kForeign ? 0 : target; }
};

// With y the capped logit and k the transform's exponent, log2 p = (y - anchor) k - log2_sum. On
// the wgmma routes the anchor is already scaled: log2 p = y k - anchor - log2_sum.
struct alignas(16) RowStatistics {
  float logprob;
  float entropy;
  float anchor;
  float log2_sum;
};

// The gradient of the loss with respect to a token's log-prob and entropy.
struct Coefficients {
  float logprob;
  float entropy;
  float entries;  // A bound on the gradients of the row's entries, which these two leave out.

  constexpr bool has_dense_part() const { return logprob != 0 || entropy != 0; }
  constexpr bool zero() const { return !has_dense_part() && entries == 0; }
};

// A token's share of the loss and the metrics.
struct alignas(16) Terms {
  float loss;
  float kl;
  float log_ratio;
  bool sampler_cut;
  bool clipped_low;
  bool clipped_high;
};

// The rest of its share of the sampler's metrics, which only a call with `sampling_logprobs`
// writes.
struct alignas(8) SamplerTerms {
  float log_ratio;
  float ratio;
};

// What `gradient_tolerance` has left out of the two gradient GEMMs, in whole rows.
struct WorkTally {
  int rows;
  float left_out[2];
};

struct Summary {
  i64 status;
  int live_bounds[2];
  int active_bounds[2];
  float entropy_threshold;
  int entropy_kept;
  // The weight product's alpha, then a beta of 0 and of 1: cuBLASLt wants all on the device if
  // one is.
  float product_scalars[3];
  SchedulerCounters scheduler;
  int live_sequences;   // Only after `count_live_sequences`.
  int finished_blocks;  // Of `chunk_objective`.
  WorkTally work;
  int dense_bounds[2];  // Only after `list_dense_rows`.
};

struct Batch {
  Summary* summary;
  Token* tokens;
  int* live;             // The live tokens, in order.
  int* sequence_starts;  // [sequences + 1], into `live`.
  RowStatistics* statistics;
  Coefficients* coefficients;
  Terms* terms;
  SamplerTerms* sampler_terms;
  int token_count;
  int sequence_count;
};

// A run of tokens whose length only the device knows: those in [bounds[0], bounds[1]) of
// `tokens`, less the first `skip`, and at most `limit`.
struct RowList {
  const int* tokens = nullptr;
  const int* bounds = nullptr;
  const int* total = nullptr;  // Where the list that this run was cut from ends.
  int skip = 0;
  int limit = 0;

  constexpr int begin() const { return bounds[0] + skip; }
  constexpr int count() const {
    const int left = bounds[1] - begin();
    return left < 0 ? 0 : (left < limit ? left : limit);
  }
  constexpr int token(int row) const { return tokens[begin() + row]; }
  constexpr bool reaches_end() const { return begin() + count() >= *total; }
};

struct TokenOutputs {
  Field logprobs;
  Field entropy;
};

struct Upstream {
  Field logprobs;
  Field entropy;
};

struct PrepareArgs {
  Batch batch;
  Field token_ids;
  Field mask;
  Field offsets;
  Field temperature;
  Upstream upstream;  // If given, a token with no upstream gradient counts as masked.
  TokenOutputs outputs;
  i64* status;
  int positions;  // T; in the packed layout, the most that a sequence may have.
  int vocab;
  int tokens_per_block;
  int first_id;  // Of the shard.
  int columns;
};

struct CutChunksArgs {
  Batch batch;
  int* chunk_starts;  // Receives chunk_count + 1 offsets into `live`.
  int chunk_count;
  int chunk_rows;
};

struct UpstreamArgs {
  Batch batch;
  Upstream upstream;
  i64* status;
  float otherwise;  // For the log-probs, if they have no upstream gradient.
};

inline constexpr int kUpstreamTokensPerBlock = 1024;

struct EntropyThresholdArgs {
  Batch batch;
  double quantile;
};

// The rows of a chunk that have a gradient, packed to its front.
struct Selection {
  int* tokens;
  int* source_rows;  // Where in the chunk each packed row was.
  int* movers;       // Scratch.
  float* scales;     // The factor that each packed row of the logit gradient still lacks.
};

struct SelectArgs {
  Batch batch;
  RowList rows;
  Selection selection;
  bool normalised;
  float slope;
};

// The gradients that a call has written. Any may be absent.
struct Gradients {
  Field rows;  // Of the logits or the hidden states.
  Field weight;
  Field bias;
  int vocab;  // The rows of `weight`.
};

struct PublishArgs {
  Batch batch;
  Operand loss_scale;
  Operand num_items;
  Operand num_sequences;
  float* loss;
  i64* status;
  bool has_sampler_terms;
  float* metrics[metric::kCount];  // Null where one is not wanted.
  Gradients gradients;
};

struct SpoilArgs {
  Batch batch;
  Upstream upstream;  // Absent if any token may have a gradient.
  Gradients gradients;
};

}  // namespace grpojit::abi
