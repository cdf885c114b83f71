#include "lib/schema/settings.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "lib/schema/setting_field.h"
#include "templates/head/abi/rows.h"

namespace grpojit {
namespace {

// Kernels hold settings as floats, so the limits keep them and their products in that range.
constexpr double kFloatMax = std::numeric_limits<float>::max();
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr SettingRange kFinite{-kFloatMax, kFloatMax, "a finite number"};
constexpr SettingRange kNumber{-kInfinity, kInfinity, "a number"};
constexpr SettingRange kNotNegative{0, kInfinity, "0 or more"};
constexpr SettingRange kNotPositive{-kInfinity, 0, "0 or less"};
constexpr SettingRange kCount{0, kFloatMax, "a finite number, 0 or more"};
constexpr SettingRange kWhole{0, 0x1p62, "a whole number, 0 or more"};
constexpr SettingRange kLength{1, 0x1p62, "a whole number above 0"};
constexpr SettingRange kWholeOrOff{-1, 0x1p62, "a whole number, or 0 or -1 for none"};
constexpr SettingRange kPositive{1e-30, kFloatMax, "a finite number above 0"};
constexpr SettingRange kCap{1e-30, kInfinity, "a number above 0"};
constexpr SettingRange kScale{abi::kLeastTemperature, abi::kMostTemperature,
                              "a number above 0, from 1e-4 to 1e4"};
constexpr SettingRange kFraction{0, 1, "a number from 0 to 1"};
constexpr SettingRange kMixture{1e-6, 1 - 1e-6,
                                "a number from 1e-6 to 1 - 1e-6; for a KL, choose that kind"};

// A row's name and field. The second form also passes the number to the objective, under that name.
#define GRPOJIT_SETTING(Owner, member) .name = #member, .field = kFieldOf<&Owner::member>
#define GRPOJIT_PASSED(member, its_range)                   \
  GRPOJIT_SETTING(Objective, member), .range = (its_range), \
      .launch_argument = &abi::Settings::member

// Those of the transform and the objective come first, since `option_names` has only them.
constexpr SettingInfo kSettings[] = {
    {GRPOJIT_SETTING(LogitTransform, temperature), .range = kScale},
    {GRPOJIT_SETTING(LogitTransform, logit_scale), .range = kScale},
    {GRPOJIT_SETTING(LogitTransform, logit_softcap), .range = kScale,
     .compiled = Compiled::kPresence},
    {GRPOJIT_SETTING(LogitTransform, entropy_over), .compiled = Compiled::kValue},

    {GRPOJIT_SETTING(Objective, loss_type), .compiled = Compiled::kValue},
    {GRPOJIT_SETTING(Objective, aggregation)},
    {GRPOJIT_SETTING(Objective, importance_sampling_level), .compiled = Compiled::kValue},
    {GRPOJIT_SETTING(Objective, epsilon_low), .range = kNotNegative},
    {GRPOJIT_SETTING(Objective, epsilon_high), .range = kNotNegative},
    {GRPOJIT_SETTING(Objective, delta), .range = kCap},
    {GRPOJIT_PASSED(beta, kFinite)},
    {GRPOJIT_SETTING(Objective, kl_estimator), .compiled = Compiled::kValue},
    {GRPOJIT_SETTING(Objective, use_bias_correction_kl), .compiled = Compiled::kValue},
    // Under a support, an entropy bonus needs the dense gradient.
    {GRPOJIT_SETTING(Objective, entropy_coef), .range = kFinite, .compiled = Compiled::kPresence,
     .launch_argument = &abi::Settings::entropy_coef},
    {GRPOJIT_SETTING(Objective, top_entropy_quantile), .range = kFraction,
     .compiled = Compiled::kPresence},
    {GRPOJIT_SETTING(Objective, off_policy_mask_threshold), .range = kNumber,
     .compiled = Compiled::kPresence, .launch_argument = &abi::Settings::off_policy_mask_threshold},
    {GRPOJIT_SETTING(Objective, loss_scale), .range = kFinite},
    {GRPOJIT_SETTING(Objective, num_items_in_batch), .range = kCount},
    {GRPOJIT_SETTING(Objective, num_sequences), .range = kPositive},
    {GRPOJIT_SETTING(Objective, world_size), .range = kPositive},
    {GRPOJIT_SETTING(Objective, max_completion_length), .range = kPositive},
    {GRPOJIT_PASSED(cispo_floor, kCount)},
    {GRPOJIT_PASSED(sapo_temperature_pos, kPositive)},
    {GRPOJIT_PASSED(sapo_temperature_neg, kPositive)},
    {GRPOJIT_PASSED(vespo_k_pos, kFinite)},
    {GRPOJIT_PASSED(vespo_lambda_pos, kFinite)},
    {GRPOJIT_PASSED(vespo_k_neg, kFinite)},
    {GRPOJIT_PASSED(vespo_lambda_neg, kFinite)},
    {GRPOJIT_PASSED(log_ratio_min, kNotPositive)},
    {GRPOJIT_PASSED(log_ratio_max, kNotNegative)},
    {GRPOJIT_SETTING(Objective, kl_aggregation)},
    {GRPOJIT_SETTING(Objective, entropy_aggregation)},
    {GRPOJIT_SETTING(Objective, count_empty_sequences)},
    {GRPOJIT_SETTING(Objective, token_level_kl_correction)},
    {GRPOJIT_SETTING(Objective, vespo_drop_zero_weights)},
    {GRPOJIT_PASSED(geo_mean_weight_epsilon, kCount)},
    {GRPOJIT_SETTING(Objective, sampler_correction)},
    {GRPOJIT_SETTING(Objective, sampler_level), .compiled = Compiled::kValue},
    {GRPOJIT_PASSED(sampler_ratio_min, kCount)},
    {GRPOJIT_PASSED(sampler_ratio_max, kCap)},

    {GRPOJIT_SETTING(GroupAdvantagesArgs, group_size), .range = kWhole},
    {.name = "advantage_estimator", .field = kFieldOf<&GroupAdvantagesArgs::estimator>},
    {.name = "advantage_epsilon",
     .field = kFieldOf<&GroupAdvantagesArgs::epsilon>,
     .range = kCount},
    {GRPOJIT_SETTING(GroupAdvantagesArgs, keep_lone_rewards)},

    {GRPOJIT_SETTING(Sampling, top_k), .range = kWholeOrOff},
    {GRPOJIT_SETTING(Sampling, top_p), .range = kFraction},
    {GRPOJIT_SETTING(Sampling, min_p), .range = kFraction},

    {GRPOJIT_SETTING(Head, gradient_tolerance), .range = kFraction,
     .compiled = Compiled::kPresence},

    {.name = "attention_scale", .field = kFieldOf<&Attention::scale>, .range = kPositive},
    {.name = "attention_window",
     .field = kFieldOf<&Attention::window>,
     .range = kLength,
     .compiled = Compiled::kPresence},
    {.name = "attention_softcap",
     .field = kFieldOf<&Attention::softcap>,
     .range = kScale,
     .compiled = Compiled::kPresence},
    {.name = "attention_deterministic",
     .field = kFieldOf<&Attention::deterministic>,
     .compiled = Compiled::kValue},

    {.name = "divergence_kind", .field = kFieldOf<&Distillation::kind>},
    {GRPOJIT_SETTING(Distillation, jsd_beta), .range = kMixture},
    {GRPOJIT_SETTING(Distillation, teacher_logit_scale), .range = kScale},
    {GRPOJIT_SETTING(Distillation, teacher_logit_softcap), .range = kScale},
};

#undef GRPOJIT_PASSED
#undef GRPOJIT_SETTING

[[gnu::always_inline]] inline bool is_in_range(const SettingInfo& setting, double value) {
  if (setting.field.type == SettingType::kEnum)
    return value >= 0 && value < static_cast<double>(setting.field.choices().size());
  if (setting.field.type == SettingType::kInteger && value != std::trunc(value)) return false;
  return setting.range.wanted == nullptr ||
         (value >= setting.range.low && value <= setting.range.high);
}

absl::Status out_of_range(const SettingInfo& setting, double value) {
  if (setting.field.type == SettingType::kEnum)
    return invalid(setting.name, " is ", value, ", which is none of its values");
  return invalid(setting.name, " is ", value, "; wanted ", setting.range.wanted);
}

// Calls `visit(row, value)` for each setting of a group. Every call of an operation does this, so
// the walk is unrolled, which makes each row a constant and each read a plain load.
template <SettingGroup kGroup, typename Visit>
[[gnu::flatten]] void for_each_value(const void* owner, Visit visit) {
  const auto visit_row = [&]<size_t kRow> {
    constexpr auto kGet = kSettings[kRow].field.get;
    if constexpr (kSettings[kRow].field.group == kGroup) visit(kSettings[kRow], kGet(owner));
  };
  [&]<size_t... kRows>(std::index_sequence<kRows...>) {
    (visit_row.template operator()<kRows>(), ...);
  }(std::make_index_sequence<std::size(kSettings)>());
}

template <SettingGroup kGroup>
absl::Status check_group(const void* owner) {
  const SettingInfo* wrong = nullptr;
  for_each_value<kGroup>(owner, [&](const SettingInfo& setting, SettingValue value) {
    if (value && !is_in_range(setting, *value) && wrong == nullptr) wrong = &setting;
  });
  return wrong == nullptr ? absl::OkStatus() : out_of_range(*wrong, *wrong->field.get(owner));
}

absl::StatusOr<SettingValue> parse_setting(const SettingInfo& setting, std::string_view text) {
  const std::string word = normalise_name(text);
  if (setting.field.optional && (word == "none" || word == "null")) return SettingValue();
  if (setting.field.type == SettingType::kEnum)
    return setting.field.parse_choice(setting.name, text);
  if (setting.field.type == SettingType::kBool) return parse_flag(setting.name, text);
  if (double number = 0; absl::SimpleAtod(for_abseil(text), &number)) return SettingValue(number);
  return invalid(setting.name, " is '", text, "'; wanted a number");
}

absl::Status assign_setting(const SettingInfo& setting, void* owner, SettingValue value) {
  if (value && !is_in_range(setting, *value)) return out_of_range(setting, *value);
  setting.field.set(owner, value);
  return absl::OkStatus();
}

// `names` is a prefix of the table's.
absl::StatusOr<const SettingInfo*> find_setting(std::string_view name, Names names) {
  GRPOJIT_ASSIGN_OR_RETURN(const size_t index, find_name("option", name, names));
  return &kSettings[index];
}

template <typename Set>
auto* owner_in(Set& set, const SettingInfo& setting) {
  using Void = std::conditional_t<std::is_const_v<Set>, const void, void>;
  Void* const owners[] = {&set.transform, &set.objective, &set.advantages,  &set.sampling,
                          &set.head,      &set.attention, &set.distillation};
  return owners[static_cast<size_t>(setting.field.group)];
}

// A set may be meant for a sampler, which takes a greedy temperature. Any other call refuses that.
absl::Status assign_in(SettingSet& set, const SettingInfo& setting, SettingValue value) {
  if (setting.name != "temperature" || !abi::is_greedy(static_cast<float>(value.value_or(1))))
    return assign_setting(setting, owner_in(set, setting), value);
  set.transform.temperature = value.value_or(1);
  return absl::OkStatus();
}

}  // namespace

Names names_of(SettingGroup /*type*/) {
  static constexpr std::string_view kNames[] = {"transform", "objective", "advantages",  "sampling",
                                                "head",      "attention", "distillation"};
  return kNames;
}

Names names_of(SettingType /*type*/) {
  static constexpr std::string_view kNames[] = {"number", "integer", "bool", "enum"};
  return kNames;
}

Names names_of(Compiled /*type*/) {
  static constexpr std::string_view kNames[] = {"no", "presence", "value"};
  return kNames;
}

std::span<const SettingInfo> all_settings() { return kSettings; }

Names option_names() {
  constexpr auto kOptions = std::ranges::count_if(kSettings, [](const SettingInfo& row) {
    return row.field.group <= SettingGroup::kObjective;
  });
  return Names(kNamesIn<kSettings>).first(kOptions);
}

SettingValue SettingSet::get(const SettingInfo& setting) const {
  return setting.field.get(owner_in(*this, setting));
}

absl::Status SettingSet::set(std::string_view name, std::string_view text) {
  GRPOJIT_ASSIGN_OR_RETURN(const SettingInfo* setting, find_setting(name, kNamesIn<kSettings>));
  GRPOJIT_ASSIGN_OR_RETURN(const SettingValue value, parse_setting(*setting, text));
  return assign_in(*this, *setting, value);
}

absl::Status SettingSet::set(std::string_view name, double number) {
  GRPOJIT_ASSIGN_OR_RETURN(const SettingInfo* setting, find_setting(name, kNamesIn<kSettings>));
  // These have names for their values, and the parser says which numbers are among them.
  if (setting->field.type == SettingType::kEnum || setting->field.type == SettingType::kBool)
    return set(name, absl::StrFormat("%.17g", number));
  return assign_in(*this, *setting, number);
}

abi::Settings passed_settings(const Objective& objective) {
  abi::Settings passed{};
  for_each_value<SettingGroup::kObjective>(
      &objective, [&](const SettingInfo& setting, SettingValue value) {
        if (setting.launch_argument != nullptr)
          passed.*setting.launch_argument = to_float(value.value_or(0));
      });
  return passed;
}

absl::Status check_settings(const LogitTransform& transform) {
  return check_group<SettingGroup::kTransform>(&transform);
}

absl::Status check_settings(const Objective& objective) {
  return check_group<SettingGroup::kObjective>(&objective);
}

absl::Status check_settings(const GroupAdvantagesArgs& advantages) {
  return check_group<SettingGroup::kAdvantages>(&advantages);
}

absl::Status check_settings(const Sampling& sampling) {
  return check_group<SettingGroup::kSampling>(&sampling);
}

absl::Status check_settings(const Head& head) { return check_group<SettingGroup::kHead>(&head); }

absl::Status check_settings(const Attention& attention) {
  return check_group<SettingGroup::kAttention>(&attention);
}

absl::Status check_settings(const Distillation& distillation) {
  return check_group<SettingGroup::kDistillation>(&distillation);
}

Status set_option(std::string_view name, std::string_view value, Objective& objective,
                  LogitTransform& transform) {
  const auto set = [&]() -> absl::Status {
    GRPOJIT_ASSIGN_OR_RETURN(const SettingInfo* setting, find_setting(name, option_names()));
    GRPOJIT_ASSIGN_OR_RETURN(const SettingValue parsed, parse_setting(*setting, value));
    const bool of_transform = setting->field.group == SettingGroup::kTransform;
    return assign_setting(*setting, of_transform ? static_cast<void*>(&transform) : &objective,
                          parsed);
  };
  return at_boundary([&] { return to_public(set()); });
}

}  // namespace grpojit
