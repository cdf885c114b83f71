// The tables of loss types with their surrogates, and of KL estimators.
#pragma once

#include <limits>
#include <string_view>

#include "grpojit/objective.h"

namespace grpojit {

// One surrogate: the struct `type` in templates/objective/`name`.h.
struct SurrogateInfo {
  std::string_view name;
  std::string_view type;
  bool needs_sequence = false;

  bool operator==(const SurrogateInfo&) const = default;
};

// A loss type's surrogate, and the defaults that its name stands for.
struct LossTypeInfo {
  LossType id;
  std::string_view name;
  SurrogateInfo surrogate{.name = "clip", .type = "Clip"};
  Aggregation aggregation = Aggregation::kTokenMean;
  // Of a call that is a whole batch. In a part of one, the entropy is a mean over all its tokens.
  Aggregation entropy_aggregation = Aggregation::kMicroBatchTokenMean;
  ImportanceSamplingLevel level = ImportanceSamplingLevel::kToken;
  double epsilon_low = 0.2;
  double epsilon_high = 0.2;
  double delta = std::numeric_limits<double>::infinity();
};

inline constexpr SurrogateInfo kGeoMeanSurrogate{
    .name = "geo_mean", .type = "GeoMean", .needs_sequence = true};

inline constexpr LossTypeInfo kLossTypes[] = {
    {.id = LossType::kDapo, .name = "dapo", .entropy_aggregation = Aggregation::kTokenMean},
    {.id = LossType::kBnpo, .name = "bnpo", .aggregation = Aggregation::kMicroBatchTokenMean},
    {.id = LossType::kGrpo, .name = "grpo", .aggregation = Aggregation::kSequenceMean},
    {.id = LossType::kDrGrpo, .name = "dr_grpo", .aggregation = Aggregation::kFixedLength},
    {.id = LossType::kLuspo,
     .name = "luspo",
     .aggregation = Aggregation::kSequenceSum,
     .level = ImportanceSamplingLevel::kSequence},
    {.id = LossType::kCispo,
     .name = "cispo",
     .surrogate = {.name = "cispo", .type = "Cispo"},
     .entropy_aggregation = Aggregation::kTokenMean,
     .epsilon_high = 5},
    {.id = LossType::kVespo,
     .name = "vespo",
     .surrogate = {.name = "vespo", .type = "Vespo", .needs_sequence = true},
     .entropy_aggregation = Aggregation::kTokenMean},
    {.id = LossType::kDppo,
     .name = "dppo",
     .surrogate = {.name = "dppo", .type = "Dppo"},
     .delta = 20},
    {.id = LossType::kReinforce,
     .name = "reinforce",
     .surrogate = {.name = "reinforce", .type = "Reinforce"}},
    {.id = LossType::kSapo,
     .name = "sapo",
     .surrogate = {.name = "sapo", .type = "Sapo"},
     .aggregation = Aggregation::kSequenceMean},
    {.id = LossType::kGeoMean,
     .name = "geo_mean",
     .surrogate = kGeoMeanSurrogate,
     .aggregation = Aggregation::kSequenceMean},
    {.id = LossType::kGspo,
     .name = "gspo",
     .aggregation = Aggregation::kSequenceMean,
     .level = ImportanceSamplingLevel::kSequence,
     .epsilon_low = 3e-4,
     .epsilon_high = 4e-4},
    {.id = LossType::kGmpo,
     .name = "gmpo",
     .surrogate = kGeoMeanSurrogate,
     .aggregation = Aggregation::kSequenceMean,
     .epsilon_low = 0.4,
     .epsilon_high = 0.4},
    {.id = LossType::kPpo, .name = "ppo"},
};

// `type` is in templates/objective/kl.h.
struct KlEstimatorInfo {
  KlEstimator id;
  std::string_view name;
  std::string_view type;
};

inline constexpr KlEstimatorInfo kKlEstimators[] = {
    {.id = KlEstimator::kK3, .name = "k3", .type = "K3"},
    {.id = KlEstimator::kK3Clamped, .name = "k3_clamped", .type = "K3Clamped"},
    {.id = KlEstimator::kK1, .name = "k1", .type = "K1"},
    {.id = KlEstimator::kK2, .name = "k2", .type = "K2"},
    {.id = KlEstimator::kAbs, .name = "abs", .type = "Abs"},
    {.id = KlEstimator::kK3Plus, .name = "k3+", .type = "WithK2Gradient<K3>"},
    {.id = KlEstimator::kK3ClampedPlus, .name = "k3_clamped+", .type = "WithK2Gradient<K3Clamped>"},
    {.id = KlEstimator::kK1Plus, .name = "k1+", .type = "WithK2Gradient<K1>"},
    {.id = KlEstimator::kK2Plus, .name = "k2+", .type = "WithK2Gradient<K2>"},
    {.id = KlEstimator::kAbsPlus, .name = "abs+", .type = "WithK2Gradient<Abs>"},
};

constexpr const LossTypeInfo& info_of(LossType type) {
  return kLossTypes[static_cast<size_t>(type)];
}
constexpr const KlEstimatorInfo& info_of(KlEstimator estimator) {
  return kKlEstimators[static_cast<size_t>(estimator)];
}

}  // namespace grpojit
