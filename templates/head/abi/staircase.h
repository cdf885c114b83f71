// The arguments and sizes of the kernels behind `gradient_tolerance`. They sort a chunk's logit
// gradient so that its weight lies in one corner, and choose how much of it each GEMM must read.
// docs/architecture.md gives the method.
#pragma once

#include "templates/head/abi/batch.h"

namespace grpojit::abi {

inline constexpr int kStairThreads = 512;
// Columns are sorted within segments that fit in shared memory, and then groups of them overall.
inline constexpr int kSegmentColumns = 4096;
inline constexpr int kGroupColumns = 64;
// The sorted matrices start with one more group, which stands in for the columns left out.
inline constexpr int kMassColumns = kGroupColumns;
// The hidden gradient's GEMM stops at one of this many places.
inline constexpr int kCutLevels = 128;
// The weight gradient's GEMM reads rows in steps of this many.
inline constexpr int kCutRowStep = 64;
// The heaviest columns, whose exact weight gradient is a lower bound of the whole one's norm.
inline constexpr int kProbeColumns = 256;
// The weight gradient's GEMM stops at the end of a slice of the sorted rows.
inline constexpr int kMostSlices = 32;

// What one block takes, of the kernels that do not take one thing each.
inline constexpr int kMeasuredRowsPerBlock = 16;
inline constexpr int kRankedPerBlock = 64;
inline constexpr int kSortedRowsPerBlock = 32;

struct StairState {
  int bounds[2];  // Of the sorted rows. There are none if too little could be left out.
  int is_exact;   // 1 in that case.
  int target_groups;
  // Sizes are divided by this before they are squared, so that any loss scale stays in range.
  float unit;
  float typical_energy;  // A guess at the mean over the ids of their gradients' squared norms.
};

struct alignas(16) StairRow {
  float size;        // Roughly that of its logit gradient.
  float importance;  // 1, or 1 / its size where each row must meet the tolerance alone.
  float input_norm;  // Of its hidden states.
  int target;
};

// Over some columns of one row.
struct alignas(8) TailSums {
  float mass;    // The plain sum.
  float spread;  // The sum of each |gradient| times its weight row's distance from the mean row.
};

struct StairRoom {
  StairState* state;
  float* mean_weight;  // [H].

  // By column, in the vocabulary's order.
  // Over a slice, the sum of the norms of an id's terms in the weight gradient, and of their
  // squares. Both are [slices, columns].
  float* term_norms;
  float* energies;
  int* own_slices;  // How many slices the id needs for its own gradient to survive.
  u32* column_keys;
  // By column, as sorted within each segment.
  u16* places;
  u32* group_keys;
  int* group_positions;
  // By column, as finally sorted.
  int* ids;  // -1 for padding.
  float* distances;
  int* weight_cuts;  // For each group, how many rows it keeps.
  float* probe_norms;

  // By row, in the chunk's order.
  StairRow* rows;
  u32* row_keys;
  // By row, as sorted.
  int* source_rows;
  int* tokens;
  float* scales;
  float* least_norms;  // Lower bounds for the rows of the hidden gradient, in units.
  int* hidden_cuts;    // For each band of rows, how many columns it keeps.
  TailSums* sums;      // [groups, row_pitch].
  TailSums* tails;     // [kCutLevels, row_pitch].
  int row_pitch;

  Field gradient;  // Both have the mass columns first.
  Field weight;
  Field band;  // Some rows of the weight gradient, in fp32.
};

struct StairArgs {
  Batch batch;
  RowList rows;  // The chunk's rows that have a gradient.
  StairRoom room;
  Field gradient;
  const float* row_scales;
  Field scaled_inputs;  // Absent without a weight gradient.
  Field weight;
  Field grad_hidden;
  int vocab;
  int whole_vocab;
  int hidden;
  float slope;
  float hidden_tolerance;
  float weight_tolerance;
  float tolerance;  // As the caller gave it. The two above are this chunk's or this rank's share.
  float own_share;  // The most of its own gradient that an id may lose.
  float own_floor;  // An id's gradient counts as at least this share of the average id's.
  bool bounds_each_row;
  bool sharded;
  bool starts_tally;
  int band_rows;
  int band_groups;

  constexpr int groups() const { return ceil_div(vocab, kGroupColumns); }
  constexpr int columns() const { return groups() * kGroupColumns; }
  constexpr int segments() const { return ceil_div(vocab, kSegmentColumns); }
  constexpr int slices() const { return smaller(ceil_div(rows.limit, kCutRowStep), kMostSlices); }
  constexpr int slice_rows() const {
    return round_up(ceil_div(sorted_count(), slices()), kCutRowStep);
  }
  constexpr int probe_columns() const { return smaller(columns(), kProbeColumns); }
  constexpr int sorted_count() const { return room.state->bounds[1]; }
};

// Moves a band of the weight gradient to its ids' rows.
struct BandArgs {
  Field band;  // Absent means zeros.
  const int* ids;
  Field destination;
  int hidden;
  bool add;
};

struct WorkArgs {
  const Summary* summary;  // Null if nothing was left out.
  Field shares;
  bool wanted[2];
};

}  // namespace grpojit::abi
