// What a surrogate is given, and what it returns. A surrogate is a struct with
//
//   static Outcome evaluate(const Sample&, const Sequence&, const Settings&);
//
// that derives from `Surrogate` and hides the members that it wants otherwise. One that reads
// the `Sequence` says so in its row of lib/schema/surrogates.h.
#pragma once

#include "templates/objective/sampler.h"

namespace grpojit::kernel {

struct Sample {
  Dual logprob;
  Dual entropy;
  Dual log_ratio;  // The token's own, whatever the level.
  Dual ratio;      // At the objective's level. Not set for `summands`.
  float old_logprob;
  float ref_logprob;
  float sampling_logprob;
  float advantage;
  float surrogate_input;
  float sequence_length;
  // The importance weight is the product of these: the factors that are given for each token, and
  // those that its whole sequence shares. The second is not set for `summands`.
  float token_weight;
  float sequence_weight;
  float sampler_log_ratio;  // old_logprob - sampling_logprob.
  SamplerRatio sampler;
};

// What a surrogate wants added up over the live tokens of a sequence.
struct Summands {
  Dual own_summand;
  float constants[2];
};

struct Sequence {
  Dual mean_log_ratio;
  Dual own_mean;
  float constant_sums[2];
  float mean_drift;         // From the sampler's log-probs to the policy's.
  float sampler_log_ratio;  // The sum of its tokens'.
};

struct Outcome {
  Dual loss;
  bool clipped_low = false;
  bool clipped_high = false;
};

struct Surrogate {
  static constexpr bool kAppliesImportanceWeight = false;

  static Summands summands(const Sample& /*token*/, const Settings& /*settings*/) { return {}; }
};

}  // namespace grpojit::kernel
