// The arguments and sizes of the sampler's kernels.
#pragma once

#include "templates/abi/entries.h"
#include "templates/abi/product.h"

namespace grpojit::abi {

// Orders a row's ids: the higher logit has the lower rank, and of equal ones the lower id does.
// Every filter keeps the ranks up to some cut.
using Rank = u64;

// Over kScoreBlockColumns columns of a row, with y a capped logit and k the row's exponent.
struct alignas(8) BlockMass {
  float maximum;  // Of y.
  float mass;     // The sum of 2^((y - maximum) k).
};

// A row's log-prob takes the arithmetic of the call that will replay it.
enum class Scoring : int {
  kKnown,     // The draw has its statistics.
  kByDots,    // Its support was returned, so they come from dot products.
  kByScores,  // They come from the fused route's sums over the whole vocabulary.
};

struct DrawnRow {
  RowStatistics statistics;
  Scoring scoring;
  int listed;  // How many of its best ids are in order.
  int place;   // The drawn id's among those, or -1.
};

struct Filters {
  Operand temperature;  // On top of the transform's.
  Field top_k;
  int every_top_k;  // Where that is absent.
  Operand top_p;
  Operand min_p;
  Field allowed;
};

struct ListOutput {
  ListField field;
  int width;
};

struct SampleOutputs {
  Field token_ids;
  Field support_sizes;
  ListOutput support_ids;
  ListOutput top_ids;
  ListOutput top_logprobs;
};

// Each has a row for each row of the chunk.
struct SampleRoom {
  Field logits;  // Capped, and padded to whole blocks. Only the fused route has them here.
  BlockMass* masses;
  DrawnRow* draws;
  Rank* ranks;
  float* dots;
};

struct DrawArgs {
  Batch batch;
  int first_row;  // Of the chunk.
  int rows;
  int sequence_length;
  Field logits;  // The caller's, or if there is a head the chunk's.
  bool fused;
  bool softcap;
  Transform transform;
  Field seeds;
  Field positions;
  Filters filters;
  SampleRoom room;
  int listed_ids;
  SampleOutputs samples;
  TokenOutputs outputs;
  i64* status;

  Field hidden;
  Field weight;
  Field bias;
  int hidden_size;
  Field staged_hidden;
  float* staged_bias;
  int staged_rows;  // With the padding.

  constexpr bool has_head() const { return weight.data != nullptr; }
};

struct RescoreArgs {
  ProductArgs product;
  SampleRoom room;
};

inline constexpr int kSamplerThreads = 512;
// How many blocks of columns a team weighs.
inline constexpr int kBlocksPerWeighing = kSamplerThreads / 32;
inline constexpr int kTeamsPerSampledSupport = 32;
inline constexpr int kRescoreThreads = 128;

}  // namespace grpojit::abi
