// The arguments and sizes of the kernels that compare a student's softmax with a teacher's.
#pragma once

#include "templates/head/abi/rows.h"

namespace grpojit::abi {

// Numbered like the public enum.
enum class DivergenceKind : int { kForwardKl, kReverseKl, kJsd };

enum SideIndex : int { kStudent, kTeacher, kSides };

// Each kind is the sum over the sides of share * KL(side || centre). The centre of a KL is the side
// with no share, and that of the JSD is the mixture.
struct Divergence {
  DivergenceKind kind;
  float shares[kSides];
};

// Over one rank's columns of a row, with y a capped logit and v = (y - maximum) k.
struct ShardSums {
  float maximum[kSides];
  float sum[kSides];   // Of 2^v.
  float weighted;      // The student's sum of v 2^v.
  float target_logit;  // 0 if the target is in another shard.
};

// On each side, log2 p = (y - maximum) k - log2_sum.
struct Softmaxes {
  float maximum[kSides];
  float log2_sum[kSides];
  float entropy;
  float logprob;
};

// Each side's KL to the centre, in bits.
struct CentreKls {
  float of[kSides];
};

// By token. A forward saves both for its backward.
struct RowResults {
  Softmaxes* softmaxes;
  CentreKls* kls;
};

// The sweeps over a row. One launch may take them all, unless ranks must meet between them.
enum Sweeps : int { kNormalise = 1, kCompare = 2, kDifferentiate = 4 };

struct SideLogits {
  Field logits;
  Transform transform;
  bool softcap;
};

// A token's coefficient of the divergence is `Coefficients::entries`, which the head's kernels know
// as any gradient beyond those of the log-prob and the entropy.
struct DivergenceArgs {
  Batch batch;
  RowList rows;
  Divergence divergence;
  RowResults results;
  SideLogits sides[kSides];
  // Row i of the logits and the gradients is the list's i-th token. Otherwise they are laid out
  // like the batch.
  bool is_chunk;
  bool has_targets;
  int sweeps;
  int first_column;
  int columns;
  int cached_steps;  // How many of a thread's runs stay in shared memory between sweeps.
  // About this many clusters run at once. Each takes `rows_each` rows that lie this far apart.
  int wave;
  int rows_each;
  bool prefetches;  // Whether a cluster asks L2 for the row one wave on.

  ShardSums* shard_sums;  // [ranks, tokens].
  int ranks;
  int rank;

  // A chunk's rows are divided by a power of two, which keeps them in fp16's range.
  Field gradient;
  float* scales;  // What each row of `gradient` still lacks.
  // Before the coefficients are known, `gradient` is the divergence's alone, and this is the
  // log-prob's.
  Field logprob_gradient;
  bool is_before_coefficients;
};

struct DivergenceTokenArgs {
  Batch batch;
  Divergence divergence;
  RowResults results;
  bool is_loss;
  Loss loss;
  Field grad_divergence;
  Field grad_logprobs;
  Field divergences;
  TokenOutputs outputs;
};

// Adds one chunk's fp32 terms to some rows of a bf16 weight gradient.
struct WeightSumArgs {
  Field terms;
  Field gradient;
  int rows;
  int columns;  // A multiple of 8.
  bool is_first;
  bool is_last;
};

inline constexpr int kWeightSumRows = 8;  // For each block.
inline constexpr int kDivergenceThreads = 512;
inline constexpr int kMostRowBlocks = 8;
// In one step, each thread of a block takes a run of both sides' columns.
inline constexpr int kStepColumns = kDivergenceThreads * 8;
inline constexpr int kCachedStepBytes = kStepColumns * kSides * 4;
// An upper bound on what the row kernel declares statically.
inline constexpr int kDivergenceStaticBytes = 8192;

}  // namespace grpojit::abi
