// The parts of an objective that are launch arguments, so that changing them compiles nothing.
#pragma once

#include "templates/head/abi/batch.h"

namespace grpojit::abi {

// Numbered like the public enums.
enum class Aggregation : int {
  kTokenMean,
  kSequenceMean,
  kSequenceSum,
  kFixedLength,
  kTokenSum,
  kMicroBatchTokenMean,
  kMicroBatchSequenceMean,
  kTokenWeights = -1,  // Not public: it stands for the caller's `token_weights`.
};
enum class RatioLevel : int { kToken, kSequence, kSequenceToken };
enum class SamplerCorrection : int { kNone, kTruncate, kMask };
enum class SamplerLevel : int { kToken, kSequence, kGeometric };

inline constexpr int kUserParameters = 8;

struct Settings {
  float epsilon_low;
  float epsilon_high;
  float delta;
  float beta;
  float entropy_coef;
  float off_policy_mask_threshold;  // Infinite without the mask.
  float cispo_floor;
  float sapo_temperature_pos;
  float sapo_temperature_neg;
  float vespo_k_pos;
  float vespo_lambda_pos;
  float vespo_k_neg;
  float vespo_lambda_neg;
  float log_ratio_min;
  float log_ratio_max;
  float geo_mean_weight_epsilon;
  float sampler_ratio_min;
  float sampler_ratio_max;
  float user[kUserParameters];
  SamplerCorrection sampler_correction;
  SamplerLevel sampler_level;
  bool token_level_kl_correction;
  bool vespo_drop_zero_weights;
  bool weights_per_sequence;
};

struct Normalisers {
  float world_size;
  float max_completion_length;
  Aggregation aggregation;
  Aggregation kl_aggregation;
  Aggregation entropy_aggregation;
  bool has_num_items;
  bool has_num_sequences;
  bool skips_empty_sequences;  // If so, `count_live_sequences` must have run.
};

struct Loss {
  // An array, so that a warp can read them all with one instruction.
  enum Index : int {
    kAdvantage,
    kOldLogprob,
    kRefLogprob,
    kImportanceWeight,
    kSamplingLogprob,
    kTokenWeight,
    kSurrogateInput,
    kLossScale,
    kNumItems,
    kNumSequences,
    kOperands,
  };
  Operand operands[kOperands];
  Settings settings;
  Normalisers normalisers;

  constexpr bool has(Index index) const { return operands[index].field.data != nullptr; }
};

struct ObjectiveArgs {
  Batch batch;
  RowList rows;
  Loss loss;
};

struct ChunkObjectiveArgs {
  ObjectiveArgs objective;
  SelectArgs select;
};

}  // namespace grpojit::abi
