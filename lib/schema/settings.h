// The table of settings. Checks, `set_option`, the C ABI, manifests and the Python bindings all
// walk it.
#pragma once

#include <absl/status/status.h>

#include <algorithm>
#include <limits>
#include <optional>
#include <span>
#include <string>

#include "grpojit/operations.h"
#include "lib/schema/names.h"
#include "templates/objective/args.h"

namespace grpojit {

// The struct that holds a setting: `LogitTransform`, `Objective`, `GroupAdvantagesArgs`,
// `Sampling`, `Head`, `Attention` or `Distillation`.
enum class SettingGroup : uint8_t {
  kTransform,
  kObjective,
  kAdvantages,
  kSampling,
  kHead,
  kAttention,
  kDistillation
};
enum class SettingType : uint8_t { kNumber, kInteger, kBool, kEnum };
// What of a setting may decide the kernels and the plan: nothing, whether it differs from its
// default, or its value.
enum class Compiled : uint8_t { kNo, kPresence, kValue };

Names names_of(SettingGroup /*type*/);
Names names_of(SettingType /*type*/);
Names names_of(Compiled /*type*/);

// Any setting's value: a number, 0 or 1, or an enum's value. Empty if it is unset.
using SettingValue = std::optional<double>;

struct SettingRange {
  double low = 0;
  double high = 0;
  const char* wanted = nullptr;  // Null where the type says it all.
};

// What follows from a field's C++ type. `owner` is the struct of its group.
struct SettingField {
  SettingGroup group;
  SettingType type;
  bool optional;
  Names (*choices)();
  SettingValue (*get)(const void* owner);
  void (*set)(void* owner, SettingValue value);
  absl::StatusOr<double> (*parse_choice)(std::string_view what, std::string_view text);
};

struct SettingInfo {
  std::string_view name;
  SettingField field;
  SettingRange range;
  Compiled compiled = Compiled::kNo;
  float abi::Settings::* launch_argument = nullptr;  // If the objective reads it as it is.
};

std::span<const SettingInfo> all_settings();
// Those of the transform and the objective, which `set_option` takes.
Names option_names();

// One of each group.
struct SettingSet {
  LogitTransform transform;
  Objective objective;
  GroupAdvantagesArgs advantages;  // With no tensors.
  Sampling sampling;               // Likewise.
  Head head;                       // Likewise.
  Attention attention;             // Likewise.
  Distillation distillation;

  SettingValue get(const SettingInfo& setting) const;
  // A refused value changes nothing.
  absl::Status set(std::string_view name, std::string_view text);
  absl::Status set(std::string_view name, double number);
};

// Kernels take settings as floats. An infinite one becomes the largest finite one.
inline float to_float(double value) {
  constexpr double kLargest = std::numeric_limits<float>::max();
  return static_cast<float>(std::clamp(value, -kLargest, kLargest));
}

// With each `launch_argument` filled in, and 0 for one that is unset.
abi::Settings passed_settings(const Objective& objective);

absl::Status check_settings(const LogitTransform& transform);
absl::Status check_settings(const Objective& objective);
absl::Status check_settings(const GroupAdvantagesArgs& advantages);
absl::Status check_settings(const Sampling& sampling);
absl::Status check_settings(const Head& head);
absl::Status check_settings(const Attention& attention);
absl::Status check_settings(const Distillation& distillation);

}  // namespace grpojit
