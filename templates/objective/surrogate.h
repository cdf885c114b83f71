// What a surrogate is given, and what it returns. A surrogate is a struct with
//
//   static Outcome evaluate(const Sample&, const Sequence&, const Settings&);
//
// that derives from `Surrogate` and hides the members that it wants otherwise.
#pragma once

#include "templates/abi/objective.h"
#include "templates/objective/dual.h"

namespace grpojit::kernel {

inline constexpr float kLogRatioLimit = 20;

struct Sample {
  Dual logprob;
  Dual log_ratio;  // The token's own, whatever the level.
  Dual ratio;      // At the objective's level. Not set for `summands`.
  float old_logprob;
  float ref_logprob;
  float advantage;
  float importance_weight;
};

// What a surrogate wants added up over the live tokens of a sequence.
struct Summands {
  Dual own_term;
  float constants[2];
};

struct Sequence {
  float length;
  Dual mean_log_ratio;
  Dual own_mean;
  float constant_sums[2];
  float mean_drift;  // From the sampler's log-probs to the policy's.
};

struct Outcome {
  Dual loss;
  bool clipped_low = false;
  bool clipped_high = false;
};

struct Surrogate {
  static constexpr bool kNeedsSequence = false;
  static constexpr bool kAppliesImportanceWeight = false;

  static Summands summands(const Sample& /*token*/, const Settings& /*settings*/) { return {}; }
};

}  // namespace grpojit::kernel
