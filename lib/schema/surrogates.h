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

struct LossTypeInfo {
  LossType id;
  std::string_view name;
  SurrogateInfo surrogate{.name = "clip", .type = "Clip"};
  Aggregation aggregation = Aggregation::kTokenMean;
  Aggregation entropy_aggregation = Aggregation::kMicroBatchTokenMean;
  double default_delta = std::numeric_limits<double>::infinity();
};

inline constexpr LossTypeInfo kLossTypes[] = {
    {.id = LossType::kDapo, .name = "dapo", .entropy_aggregation = Aggregation::kTokenMean},
    {.id = LossType::kBnpo, .name = "bnpo"},
    {.id = LossType::kGrpo, .name = "grpo", .aggregation = Aggregation::kSequenceMean},
    {.id = LossType::kDrGrpo, .name = "dr_grpo", .aggregation = Aggregation::kFixedLength},
    {.id = LossType::kLuspo, .name = "luspo", .aggregation = Aggregation::kSequenceSum},
    {.id = LossType::kCispo,
     .name = "cispo",
     .surrogate = {.name = "cispo", .type = "Cispo"},
     .entropy_aggregation = Aggregation::kTokenMean},
    {.id = LossType::kVespo,
     .name = "vespo",
     .surrogate = {.name = "vespo", .type = "Vespo", .needs_sequence = true},
     .entropy_aggregation = Aggregation::kTokenMean},
    {.id = LossType::kDppo,
     .name = "dppo",
     .surrogate = {.name = "dppo", .type = "Dppo"},
     .default_delta = 20},
    {.id = LossType::kReinforce,
     .name = "reinforce",
     .surrogate = {.name = "reinforce", .type = "Reinforce"}},
    {.id = LossType::kSapo,
     .name = "sapo",
     .surrogate = {.name = "sapo", .type = "Sapo"},
     .aggregation = Aggregation::kSequenceMean},
    {.id = LossType::kGeoMean,
     .name = "geo_mean",
     .surrogate = {.name = "geo_mean", .type = "GeoMean", .needs_sequence = true},
     .aggregation = Aggregation::kSequenceMean},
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
