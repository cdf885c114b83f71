// The parts of an objective that are launch arguments, so that changing them compiles nothing.
#pragma once

#include "templates/abi/batch.h"

namespace grpojit::abi {

// Numbered like the public enums.
enum class Aggregation : int { kTokenMean, kSequenceMean, kSequenceSum, kFixedLength };
enum class RatioLevel : int { kToken, kSequence, kSequenceToken };
enum class AdvantageEstimator : int { kGrpo, kDrGrpo, kBatchScaled, kLeaveOneOut };

inline constexpr int kUserParameters = 8;

struct Settings {
  float epsilon_low;
  float epsilon_high;
  float delta;
  float beta;
  float entropy_coef;
  float off_policy_mask_threshold;
  float cispo_floor;
  float sapo_temperature_pos;
  float sapo_temperature_neg;
  float vespo_k_pos;
  float vespo_lambda_pos;
  float vespo_k_neg;
  float vespo_lambda_neg;
  float user[kUserParameters];
  bool weights_per_sequence;
};

struct Normalisers {
  float world_size;
  float max_completion_length;
  Aggregation aggregation;
  bool has_num_items;
  bool has_num_sequences;
  bool entropy_by_token_mean;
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

struct AdvantagesArgs {
  Field rewards;
  Field offsets;
  Field advantages;
  i64* status;
  double epsilon;
  int count;
  int groups;
  int group_size;
  AdvantageEstimator estimator;
};

}  // namespace grpojit::abi
