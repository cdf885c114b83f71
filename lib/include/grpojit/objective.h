// The settings of the loss. docs/objectives.md gives the formulas.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "grpojit/export.h"
#include "grpojit/status.h"
#include "grpojit/tensor.h"

namespace grpojit {

enum class EntropyOver : int32_t { kVocabulary = 0, kSupport = 1 };

// z = logits * logit_scale; then softcap * tanh(z / softcap); then z / temperature.
struct LogitTransform {
  double temperature = 1;
  double logit_scale = 1;
  std::optional<double> logit_softcap;
  EntropyOver entropy_over = EntropyOver::kVocabulary;  // It matters only under `support_ids`.
};

enum class LossType : int32_t {
  kDapo = 0,
  kBnpo = 1,
  kGrpo = 2,
  kDrGrpo = 3,
  kLuspo = 4,
  kCispo = 5,
  kVespo = 6,
  kDppo = 7,
  kReinforce = 8,
  kSapo = 9,
  kGeoMean = 10,
  kGspo = 11,
  kGmpo = 12,
  kPpo = 13,
};

enum class Aggregation : int32_t {
  kTokenMean = 0,
  kSequenceMean = 1,
  kSequenceSum = 2,
  kFixedLength = 3,
  kTokenSum = 4,
  // These two count the call's own tokens and sequences, even if the global counts are given.
  kMicroBatchTokenMean = 5,
  kMicroBatchSequenceMean = 6,
};

enum class ImportanceSamplingLevel : int32_t { kToken = 0, kSequence = 1, kSequenceToken = 2 };

// What is done with a ratio of the old policy to the sampler that lies outside its bounds.
enum class SamplerCorrection : int32_t { kNone = 0, kTruncate = 1, kMask = 2 };

// That ratio is each token's own, or the product or the geometric mean over its sequence.
enum class SamplerLevel : int32_t { kToken = 0, kSequence = 1, kGeometric = 2 };

// A `Plus` estimator keeps its value and takes k2's gradient.
enum class KlEstimator : int32_t {
  kK3 = 0,
  kK3Clamped = 1,
  kK1 = 2,
  kK2 = 3,
  kAbs = 4,
  kK3Plus = 5,
  kK3ClampedPlus = 6,
  kK1Plus = 7,
  kK2Plus = 8,
  kAbsPlus = 9,
};

struct SurrogateParameter {
  std::string name;
  double value = 0;
};

inline constexpr int kMaxSurrogateParameters = 8;

// The body of a C++ function that returns one token's surrogate loss. It is compiled into the
// kernels and runs with the process's rights, so it must be trusted code. Changing a parameter's
// value compiles nothing.
struct UserSurrogate {
  std::string source;
  std::vector<SurrogateParameter> parameters;
};

struct Objective {
  LossType loss_type = LossType::kDapo;
  // Each of these five overrides what `loss_type` implies.
  std::optional<Aggregation> aggregation;
  std::optional<ImportanceSamplingLevel> importance_sampling_level;
  std::optional<double> epsilon_low;
  std::optional<double> epsilon_high;
  std::optional<double> delta;

  double beta = 0;
  KlEstimator kl_estimator = KlEstimator::kK3;
  bool use_bias_correction_kl = false;

  double entropy_coef = 0;
  double top_entropy_quantile = 1;
  std::optional<double> off_policy_mask_threshold;

  Scalar loss_scale = 1.0;
  std::optional<Scalar> num_items_in_batch;
  std::optional<Scalar> num_sequences;
  double world_size = 1;
  std::optional<double> max_completion_length;

  double cispo_floor = 0;
  double sapo_temperature_pos = 1.0;
  double sapo_temperature_neg = 1.05;
  double vespo_k_pos = 2;
  double vespo_lambda_pos = 3;
  double vespo_k_neg = 3;
  double vespo_lambda_neg = 2;

  std::optional<UserSurrogate> surrogate;  // Replaces the one that `loss_type` implies.

  double log_ratio_min = -20;
  double log_ratio_max = 20;
  std::optional<Aggregation> kl_aggregation;  // Unset, the KL term is weighed as the surrogate is.
  std::optional<Aggregation> entropy_aggregation;  // Overrides the one that `loss_type` implies.
  bool count_empty_sequences = true;               // Where `num_sequences` is not given.
  bool token_level_kl_correction = false;  // `use_bias_correction_kl` takes the token's own ratio.
  bool vespo_drop_zero_weights = false;
  double geo_mean_weight_epsilon = 0;

  SamplerCorrection sampler_correction = SamplerCorrection::kNone;  // Needs `sampling_logprobs`.
  SamplerLevel sampler_level = SamplerLevel::kToken;
  std::optional<double> sampler_ratio_min;
  std::optional<double> sampler_ratio_max;
};

// Sets a field of `objective` or `transform` from text, as a config file holds it. Names and
// values take any letter case, and `-` for `_`; "none" clears an optional field. An unknown name
// is an error that suggests the nearest.
GRPOJIT_API Status set_option(std::string_view name, std::string_view value, Objective& objective,
                              LogitTransform& transform);

}  // namespace grpojit
