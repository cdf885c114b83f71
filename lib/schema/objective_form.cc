#include "lib/schema/objective_form.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <cmath>

#include "cache/key.h"
#include "lib/schema/settings.h"

namespace grpojit {
namespace {

bool is_word_character(char c) { return absl::ascii_isalnum(c) || c == '_'; }

absl::Status take_user_surrogate(const UserSurrogate& user, bool has_ref_logprobs,
                                 ObjectiveForm& form) {
  if (!mentions(user.source, "return")) return invalid("the surrogate's source returns nothing");
  if (user.parameters.size() > kMaxSurrogateParameters) {
    return invalid("the surrogate has ", user.parameters.size(), " parameters, and the most is ",
                   kMaxSurrogateParameters);
  }
  if (!has_ref_logprobs && mentions(user.source, "ref_logprob")) {
    return invalid("the surrogate reads ref_logprob, so it needs ref_logprobs");
  }
  for (const auto& [name, value] : user.parameters) {
    if (name.empty() || absl::ascii_isdigit(name[0]) ||
        !std::ranges::all_of(name, is_word_character)) {
      return invalid("the surrogate's parameter '", name, "' is not a C++ identifier");
    }
    if (std::isnan(value)) return invalid("the surrogate's parameter ", name, " is NaN");
    form.user_parameters.push_back(name);
  }
  form.user_source = user.source;
  form.needs_sequence = mentions(user.source, "sequence_log_ratio");
  return absl::OkStatus();
}

}  // namespace

bool mentions(std::string_view source, std::string_view word) {
  while (!source.empty()) {
    size_t length = std::ranges::find_if_not(source, is_word_character) - source.begin();
    if (source.substr(0, length) == word) return true;
    if (length == 0 && source.starts_with("//")) length = source.find('\n');
    if (length == 0 && source.starts_with("/*")) length = source.find("*/", 2);
    source.remove_prefix(std::clamp<size_t>(length, 1, source.size()));
  }
  return false;
}

absl::StatusOr<ObjectiveForm> form_of(const Objective& objective, bool has_ref_logprobs) {
  GRPOJIT_RETURN_IF_ERROR(check_settings(objective));
  if (objective.beta != 0 && !has_ref_logprobs) {
    return invalid("beta is ", objective.beta, ", so ref_logprobs is needed");
  }
  ObjectiveForm form;
  if (objective.surrogate) {
    GRPOJIT_RETURN_IF_ERROR(take_user_surrogate(*objective.surrogate, has_ref_logprobs, form));
  } else {
    form.surrogate = info_of(objective.loss_type).surrogate;
    form.needs_sequence = form.surrogate->needs_sequence;
  }
  form.level = objective.importance_sampling_level;
  form.kl = has_ref_logprobs;
  if (form.kl) {
    form.kl_estimator = objective.kl_estimator;
    form.kl_bias_correction = objective.use_bias_correction_kl;
  }
  form.off_policy_mask = objective.off_policy_mask_threshold.has_value();
  form.entropy_quantile = objective.top_entropy_quantile < 1;
  form.needs_sequence |= form.level != ImportanceSamplingLevel::kToken || form.off_policy_mask;
  return form;
}

Objective objective_covering(const ObjectiveForm& form) {
  Objective objective{.importance_sampling_level = form.level,
                      .kl_estimator = form.kl_estimator,
                      .use_bias_correction_kl = form.kl_bias_correction};
  if (form.off_policy_mask) objective.off_policy_mask_threshold = 0;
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
                     : concat("surrogate=user:", cache::to_hex(cache::digest(user)).substr(0, 8));
  text += concat(" level=", name_of(form.level));
  if (form.kl) text += concat(" kl=", name_of(form.kl_estimator));
  if (form.kl_bias_correction) text += " kl_bias_correction";
  if (form.off_policy_mask) text += " off_policy_mask";
  if (form.entropy_quantile) text += " entropy_quantile";
  return text;
}

}  // namespace grpojit
