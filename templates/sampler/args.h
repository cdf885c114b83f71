// The arguments and sizes of the sampler's kernels.
#pragma once

#include "templates/head/abi/entries.h"
#include "templates/head/abi/product.h"

namespace grpojit::abi {

// Orders a row's ids: the higher logit has the lower rank, and of equal ones the lower id does.
// Every filter keeps the ranks up to some cut.
using Rank = u64;

// No id has it.
inline constexpr Rank kNoRank = ~Rank{0};

// Both ends are in it.
struct RankRange {
  Rank first;
  Rank last;

  constexpr bool holds(Rank rank) const { return rank >= first && rank <= last; }
};

// For the rank at which the weights of the ids in a range add up to a goal.
struct Search {
  RankRange range;
  u64 goal;  // Above 0.
  // An id weighs scale * 2^((y - best) * exponent), as a whole number. The defaults count ids.
  float best = 0;
  float exponent = 0;
  float scale = 1;
};

// Over kScoreBlockColumns columns of a row, with y a capped logit and k the row's exponent.
struct alignas(8) BlockMass {
  float maximum;  // Of y.
  float mass;     // The sum of 2^((y - maximum) k).
};

// What the blocks' masses and the mask tell of a row.
struct Survey {
  Rank top;     // The best logit, at the first column of its block.
  double mass;  // Where the best id's is 1.
  bool is_cut;  // Whether a filter or the mask applies.
};

// What many teams do for a row before its draw, as sweeps.h describes.
enum class Sweep : int {
  kNone,
  kSums,     // Its cut is known.
  kNucleus,  // Its cut is top-p's.
};

struct SweptRow {
  Survey survey;
  Sweep sweep;
  Search search;  // For kSums, only the end of its range counts: that is the cut.
  // The second sweep leaves the rest.
  RankRange boundary;  // The bin that holds the cut.
  u64 boundary_goal;   // 0 if there is none.
  Rank last_leader;
  // These may be above their lists' lengths.
  int boundary_count;
  int leader_count;
};

inline constexpr int kBinBits = 10;
inline constexpr int kBins = 1 << kBinBits;
inline constexpr int kShortList = 2048;
inline constexpr int kMostLeaders = 1024;

struct SweptLists {
  u64 bins[kBins];
  Rank boundary[kShortList];
  Rank leaders[kMostLeaders];
};

// Over a group's ids that lie before the boundary, with v = (y - best) k.
struct alignas(16) SweptSums {
  float sum;       // Of 2^v.
  float weighted;  // Of v 2^v.
  int count;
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
  char* spans;  // On a GPU, the sums of each span as `logprobs` takes them.
  SweptRow* swept;
  SweptLists* swept_lists;
  SweptSums* swept_sums;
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
  bool swept;  // Whether the sweeps run before the draw.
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
  int teams_per_support;

  constexpr bool has_head() const { return weight.data != nullptr; }
};

struct ScoreDrawArgs {
  DrawArgs draw;
  ScoreRowArgs rows;  // As `linear_logprobs` would have them.
};

inline constexpr int kSamplerThreads = 256;
inline constexpr int kSamplerWarps = kSamplerThreads / 32;
inline constexpr int kSpanSumsBytes = 16;

// The kernels that read whole rows give each team one slice, of this many blocks of columns.
inline constexpr int kBlocksPerSlice = 32;
constexpr int slice_count(int vocab) {
  return ceil_div(vocab, kBlocksPerSlice * kScoreBlockColumns);
}
// One team filters a shorter row sooner than the sweeps would.
constexpr bool is_worth_sweeping(int vocab) { return slice_count(vocab) > 2; }

}  // namespace grpojit::abi
