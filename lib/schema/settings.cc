#include "lib/schema/settings.h"

#include <absl/strings/numbers.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "lib/base/fork_guard.h"

namespace grpojit {
namespace {

// Kernels hold settings as floats, so the limits keep them and their products in that range.
struct Range {
  double low;
  double high;
  const char* wanted;
};

constexpr double kFloatMax = std::numeric_limits<float>::max();
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr Range kAny{};
constexpr Range kFinite{-kFloatMax, kFloatMax, "a finite number"};
constexpr Range kNumber{-kInfinity, kInfinity, "a number"};
constexpr Range kNotNegative{0, kInfinity, "0 or more"};
constexpr Range kCount{0, kFloatMax, "a finite number, 0 or more"};
constexpr Range kPositive{1e-30, kFloatMax, "a finite number above 0"};
constexpr Range kCap{1e-30, kInfinity, "a number above 0"};
constexpr Range kScale{1e-4, 1e4, "a number above 0, from 1e-4 to 1e4"};
constexpr Range kFraction{0, 1, "a number from 0 to 1"};

template <typename Transform, typename Visit>
void for_each_transform_setting(Transform& transform, Visit visit) {
  visit("temperature", transform.temperature, kScale);
  visit("logit_scale", transform.logit_scale, kScale);
  visit("logit_softcap", transform.logit_softcap, kScale);
}

template <typename Settings, typename Visit>
void for_each_objective_setting(Settings& objective, Visit visit) {
  visit("loss_type", objective.loss_type, kAny);
  visit("aggregation", objective.aggregation, kAny);
  visit("importance_sampling_level", objective.importance_sampling_level, kAny);
  visit("epsilon_low", objective.epsilon_low, kNotNegative);
  visit("epsilon_high", objective.epsilon_high, kNotNegative);
  visit("delta", objective.delta, kCap);
  visit("beta", objective.beta, kFinite);
  visit("kl_estimator", objective.kl_estimator, kAny);
  visit("use_bias_correction_kl", objective.use_bias_correction_kl, kAny);
  visit("entropy_coef", objective.entropy_coef, kFinite);
  visit("top_entropy_quantile", objective.top_entropy_quantile, kFraction);
  visit("off_policy_mask_threshold", objective.off_policy_mask_threshold, kNumber);
  visit("loss_scale", objective.loss_scale, kFinite);
  visit("num_items_in_batch", objective.num_items_in_batch, kCount);
  visit("num_sequences", objective.num_sequences, kPositive);
  visit("world_size", objective.world_size, kPositive);
  visit("max_completion_length", objective.max_completion_length, kPositive);
  visit("cispo_floor", objective.cispo_floor, kCount);
  visit("sapo_temperature_pos", objective.sapo_temperature_pos, kPositive);
  visit("sapo_temperature_neg", objective.sapo_temperature_neg, kPositive);
  visit("vespo_k_pos", objective.vespo_k_pos, kFinite);
  visit("vespo_lambda_pos", objective.vespo_lambda_pos, kFinite);
  visit("vespo_k_neg", objective.vespo_k_neg, kFinite);
  visit("vespo_lambda_neg", objective.vespo_lambda_neg, kFinite);
}

struct Check {
  absl::Status& status;

  void operator()(std::string_view name, double value, const Range& range) const {
    if (value >= range.low && value <= range.high) return;
    status.Update(invalid(name, " is ", value, "; wanted ", range.wanted));
  }
  void operator()(std::string_view /*name*/, bool /*value*/, const Range& /*range*/) const {}
  void operator()(std::string_view name, const Scalar& scalar, const Range& range) const {
    if (!scalar.tensor.present()) (*this)(name, scalar.value, range);
  }
  template <typename Enum>
    requires std::is_enum_v<Enum>
  void operator()(std::string_view name, Enum value, const Range& /*range*/) const {
    if (is_named(value)) return;
    status.Update(invalid(name, " is ", static_cast<int>(value), ", which is none of its values"));
  }
  template <typename T>
  void operator()(std::string_view name, const std::optional<T>& value, const Range& range) const {
    if (value) (*this)(name, *value, range);
  }
};

absl::Status parse(std::string_view name, std::string_view text, double& value) {
  double parsed = 0;
  if (!absl::SimpleAtod(for_abseil(text), &parsed)) {
    return invalid(name, " is '", text, "'; wanted a number");
  }
  value = parsed;
  return absl::OkStatus();
}

absl::Status parse(std::string_view name, std::string_view text, bool& value) {
  if (absl::SimpleAtob(normalise_name(text), &value)) return absl::OkStatus();
  return invalid(name, " is '", text, "'; wanted true or false");
}

absl::Status parse(std::string_view name, std::string_view text, Scalar& scalar) {
  double value = 0;
  GRPOJIT_RETURN_IF_ERROR(parse(name, text, value));
  scalar = value;
  return absl::OkStatus();
}

template <typename Enum>
  requires std::is_enum_v<Enum>
absl::Status parse(std::string_view name, std::string_view text, Enum& value) {
  GRPOJIT_ASSIGN_OR_RETURN(value, parse_name<Enum>(name, text));
  return absl::OkStatus();
}

template <typename T>
absl::Status parse(std::string_view name, std::string_view text, std::optional<T>& optional) {
  if (const std::string word = normalise_name(text); word == "none" || word == "null") {
    optional.reset();
    return absl::OkStatus();
  }
  std::conditional_t<std::is_enum_v<T>, T, double> value{};
  GRPOJIT_RETURN_IF_ERROR(parse(name, text, value));
  optional = value;
  return absl::OkStatus();
}

}  // namespace

absl::Status check_settings(const LogitTransform& transform) {
  absl::Status status;
  for_each_transform_setting(transform, Check{status});
  return status;
}

absl::Status check_settings(const Objective& objective) {
  absl::Status status;
  for_each_objective_setting(objective, Check{status});
  return status;
}

Names option_names() {
  return made_once([] {
    std::vector<std::string_view> names;
    const auto add = [&](std::string_view name, const auto&, const Range&) {
      names.push_back(name);
    };
    const LogitTransform transform;
    const Objective objective;
    for_each_transform_setting(transform, add);
    for_each_objective_setting(objective, add);
    return names;
  });
}

Status set_option(std::string_view name, std::string_view value, Objective& objective,
                  LogitTransform& transform) {
  return at_boundary([&] {
    const absl::StatusOr<size_t> index = find_name("option", name, option_names());
    if (!index.ok()) return to_public(index.status());
    absl::Status status;
    const auto set = [&](std::string_view known, auto& field, const Range& range) {
      if (known != option_names()[*index]) return;
      auto parsed = field;
      status = parse(known, value, parsed);
      if (status.ok()) Check{status}(known, parsed, range);
      if (status.ok()) field = parsed;
    };
    for_each_transform_setting(transform, set);
    for_each_objective_setting(objective, set);
    return to_public(status);
  });
}

}  // namespace grpojit
