// The part of an objective that is compiled in.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lib/schema/names.h"
#include "lib/schema/surrogates.h"

namespace grpojit {

struct ObjectiveForm {
  std::optional<SurrogateInfo> surrogate;  // Empty for the user's own.
  std::string user_source;
  std::vector<std::string> user_parameters;
  bool needs_sequence = false;
  ImportanceSamplingLevel level = ImportanceSamplingLevel::kToken;
  bool kl = false;  // Whether there are reference log-probs, since beta may follow a schedule.
  KlEstimator kl_estimator = KlEstimator::kK3;
  bool kl_bias_correction = false;
  bool off_policy_mask = false;
  bool entropy_quantile = false;
  bool sampler_by_sequence = false;

  // Whether a token's gradient is known as soon as its own row is summed.
  bool is_token_local() const { return !needs_sequence && !entropy_quantile; }

  // Whether the user's surrogate names one of its inputs, such as "entropy".
  bool surrogate_reads(std::string_view input) const;

  bool operator==(const ObjectiveForm&) const = default;
};

// Also checks the settings, and that they fit together.
absl::StatusOr<ObjectiveForm> form_of(const Objective& objective, bool has_ref_logprobs);

// An objective whose prewarm covers `form`.
Objective objective_covering(const ObjectiveForm& form);

// Such as "surrogate=clip level=token".
std::string text_of(const ObjectiveForm& form);

}  // namespace grpojit
