#include "lib/schema/problem.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <cmath>

#include "cache/key.h"
#include "lib/schema/settings.h"

namespace grpojit {
namespace {

constexpr SurrogateInfo kClip{"clip", "Clip"};
constexpr SurrogateInfo kCispo{"cispo", "Cispo"};
constexpr SurrogateInfo kVespo{"vespo", "Vespo", true};
constexpr SurrogateInfo kDppo{"dppo", "Dppo"};
constexpr SurrogateInfo kReinforce{"reinforce", "Reinforce"};
constexpr SurrogateInfo kSapo{"sapo", "Sapo"};
constexpr SurrogateInfo kGeoMean{"geo_mean", "GeoMean", true};

// In the order of `LossType`.
constexpr LossTypeInfo kLossTypes[] = {
    {&kClip, Aggregation::kTokenMean, true},  // dapo
    {&kClip, Aggregation::kTokenMean},        // bnpo
    {&kClip, Aggregation::kSequenceMean},     // grpo
    {&kClip, Aggregation::kFixedLength},      // dr_grpo
    {&kClip, Aggregation::kSequenceSum},      // luspo
    {&kCispo, Aggregation::kTokenMean, true}, {&kVespo, Aggregation::kTokenMean, true},
    {&kDppo, Aggregation::kTokenMean},        {&kReinforce, Aggregation::kTokenMean},
    {&kSapo, Aggregation::kSequenceMean},     {&kGeoMean, Aggregation::kSequenceMean},
};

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

Names names_of(Op /*type*/) {
  static constexpr std::string_view kNames[] = {"logprobs",
                                                "logprobs_backward",
                                                "grpo_loss",
                                                "linear_logprobs",
                                                "linear_logprobs_backward",
                                                "linear_grpo_loss",
                                                "group_advantages",
                                                "scale_gradient"};
  return kNames;
}

const LossTypeInfo& info_of(LossType type) { return kLossTypes[static_cast<size_t>(type)]; }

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

std::string Problem::text() const {
  std::string text(name_of(op));
  if (!has_tokens()) return text;
  text += concat(" vocab=", vocab);
  if (is_linear()) text += concat(" hidden=", hidden);
  text += concat(" ", name_of(dtype));
  const auto flag = [&](bool set, std::string_view name) {
    if (set) text += concat(" ", name);
  };
  flag(!aligned, "unaligned");
  flag(softcap, "softcap");
  flag(bias, "bias");
  flag(grad_input, is_linear() ? "grad_hidden" : "grad_logits");
  flag(grad_weight, grad_weight_fp32 ? "grad_weight=fp32" : "grad_weight");
  flag(grad_bias, "grad_bias");
  flag(saved, "saved");
  flag(sharded, sums_grad_hidden ? "sharded sum_grad_hidden" : "sharded");
  if (!is_loss()) return text;

  std::string user = objective.user_source;
  for (const std::string& name : objective.user_parameters) user += concat(" ", name);
  text += objective.surrogate != nullptr
              ? concat(" surrogate=", objective.surrogate->name)
              : concat(" surrogate=user:", cache::to_hex(cache::digest(user)).substr(0, 8));
  text += concat(" level=", name_of(objective.level));
  flag(objective.kl, concat("kl=", name_of(objective.kl_estimator)));
  flag(objective.kl_bias_correction, "kl_bias_correction");
  flag(objective.off_policy_mask, "off_policy_mask");
  flag(objective.entropy_quantile, "entropy_quantile");
  return text;
}

}  // namespace grpojit
