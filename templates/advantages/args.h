#pragma once

#include "templates/device/basics.h"

namespace grpojit::abi {

// Numbered like the public enum.
enum class AdvantageEstimator : int {
  kGrpo,
  kDrGrpo,
  kBatchScaled,
  kLeaveOneOut,
  kGpg,
  kPassAtK,
  kUnscaledPassAtK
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
  bool keep_lone_rewards;
};

}  // namespace grpojit::abi
