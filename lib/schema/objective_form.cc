#include "lib/schema/objective_form.h"

#include <algorithm>
#include <cmath>

#include "cache/key.h"
#include "lib/schema/settings.h"
#include "lib/schema/surrogate_source.h"

namespace grpojit {
namespace {

absl::Status take_user_surrogate(const UserSurrogate& user, bool has_ref_logprobs,
                                 ObjectiveForm& form) {
  GRPOJIT_ASSIGN_OR_RETURN(form.user_source, check_surrogate_source(user.source));
  if (user.parameters.size() > kMaxSurrogateParameters) {
    return invalid("the surrogate has ", user.parameters.size(), " parameters, and the most is ",
                   kMaxSurrogateParameters);
  }
  for (const auto& [name, value] : user.parameters) {
    if (!is_identifier(name)) {
      return invalid("the surrogate's parameter '", name, "' is not a C++ identifier");
    }
    if (std::isnan(value)) return invalid("the surrogate's parameter ", name, " is NaN");
    form.user_parameters.push_back(name);
  }
  if (!has_ref_logprobs && form.surrogate_reads("ref_logprob"))
    return invalid("the surrogate reads ref_logprob, so it needs ref_logprobs");
  form.needs_sequence = form.surrogate_reads("sequence_log_ratio");
  return absl::OkStatus();
}

}  // namespace

bool ObjectiveForm::surrogate_reads(std::string_view input) const {
  return mentions(user_source, input) && std::ranges::count(user_parameters, input) == 0;
}

absl::StatusOr<ObjectiveForm> form_of(const Objective& objective, bool has_ref_logprobs) {
  GRPOJIT_RETURN_IF_ERROR(check_settings(objective));
  if (objective.beta != 0 && !has_ref_logprobs) {
    return invalid("beta is ", objective.beta, ", so ref_logprobs is needed");
  }
  if (objective.sampler_ratio_min && objective.sampler_ratio_max &&
      *objective.sampler_ratio_min > *objective.sampler_ratio_max) {
    return invalid("sampler_ratio_min is ", *objective.sampler_ratio_min,
                   ", which is above sampler_ratio_max, ", *objective.sampler_ratio_max);
  }
  const LossTypeInfo& type = info_of(objective.loss_type);
  ObjectiveForm form;
  if (objective.surrogate) {
    GRPOJIT_RETURN_IF_ERROR(take_user_surrogate(*objective.surrogate, has_ref_logprobs, form));
  } else {
    form.surrogate = type.surrogate;
    form.needs_sequence = form.surrogate->needs_sequence;
  }
  form.level = objective.importance_sampling_level.value_or(type.level);
  form.kl = has_ref_logprobs;
  if (form.kl) {
    form.kl_estimator = objective.kl_estimator;
    form.kl_bias_correction = objective.use_bias_correction_kl;
  }
  form.off_policy_mask = objective.off_policy_mask_threshold.has_value();
  form.entropy_quantile = objective.top_entropy_quantile < 1;
  form.sampler_by_sequence = objective.sampler_level != SamplerLevel::kToken;
  form.needs_sequence |= form.level != ImportanceSamplingLevel::kToken || form.off_policy_mask ||
                         form.sampler_by_sequence;
  return form;
}

Objective objective_covering(const ObjectiveForm& form) {
  Objective objective{.kl_estimator = form.kl_estimator,
                      .use_bias_correction_kl = form.kl_bias_correction};
  if (form.level != ImportanceSamplingLevel::kToken)
    objective.importance_sampling_level = form.level;
  if (form.off_policy_mask) objective.off_policy_mask_threshold = 0;
  if (form.sampler_by_sequence) objective.sampler_level = SamplerLevel::kSequence;
  if (form.surrogate) {
    objective.loss_type =
        std::ranges::find(kLossTypes, *form.surrogate, &LossTypeInfo::surrogate)->id;
  } else if (!form.user_source.empty()) {
    objective.surrogate = UserSurrogate{.source = form.user_source};
    for (const std::string& name : form.user_parameters)
      objective.surrogate->parameters.push_back({.name = name});
  }
  return objective;
}

std::string text_of(const ObjectiveForm& form) {
  std::string user = form.user_source;
  for (const std::string& name : form.user_parameters) user += concat(" ", name);
  std::string text =
      form.surrogate ? concat("surrogate=", form.surrogate->name)
                     : concat("surrogate=user:", cache::to_hex(cache::digest(user)).substr(0, 16));
  text += concat(" level=", name_of(form.level));
  if (form.kl) text += concat(" kl=", name_of(form.kl_estimator));
  if (form.kl_bias_correction) text += " kl_bias_correction";
  if (form.off_policy_mask) text += " off_policy_mask";
  if (form.sampler_by_sequence) text += " sampler_by_sequence";
  if (form.entropy_quantile) text += " entropy_quantile";
  return text;
}

}  // namespace grpojit
