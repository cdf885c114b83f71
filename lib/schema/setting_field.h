// Makes the `SettingField` of a member of a public struct.
#pragma once

#include <type_traits>

#include "lib/schema/settings.h"

namespace grpojit {

template <typename T>
struct WithoutOptional : std::type_identity<T> {};
template <typename T>
struct WithoutOptional<std::optional<T>> : std::type_identity<T> {};

template <typename T>
SettingValue to_setting_value(const T& value) {
  if constexpr (!std::is_same_v<T, typename WithoutOptional<T>::type>) {
    return value ? to_setting_value(*value) : std::nullopt;
  } else if constexpr (std::is_same_v<T, Scalar>) {
    // The host cannot see a value that lies on the device.
    return value.tensor.present() ? std::nullopt : SettingValue(value.value);
  } else {
    return static_cast<double>(value);
  }
}

template <typename T>
constexpr SettingType setting_type_of() {
  if (std::is_enum_v<T>) return SettingType::kEnum;
  if (std::is_same_v<T, bool>) return SettingType::kBool;
  return std::is_integral_v<T> ? SettingType::kInteger : SettingType::kNumber;
}

template <auto kMember, typename Owner, typename Field>
constexpr SettingField describe_member(Field Owner::* /*member*/) {
  using Value = typename WithoutOptional<Field>::type;
  constexpr bool kOptional = !std::is_same_v<Field, Value>;
  SettingField field{.group = std::is_same_v<Owner, LogitTransform> ? SettingGroup::kTransform
                              : std::is_same_v<Owner, Objective>    ? SettingGroup::kObjective
                              : std::is_same_v<Owner, Sampling>     ? SettingGroup::kSampling
                              : std::is_same_v<Owner, Head>         ? SettingGroup::kHead
                              : std::is_same_v<Owner, Attention>    ? SettingGroup::kAttention
                              : std::is_same_v<Owner, Distillation> ? SettingGroup::kDistillation
                                                                    : SettingGroup::kAdvantages,
                     .type = setting_type_of<Value>(),
                     .optional = kOptional,
                     .get =
                         [](const void* owner) {
                           return to_setting_value(static_cast<const Owner*>(owner)->*kMember);
                         },
                     .set =
                         [](void* owner, SettingValue value) {
                           Field& member = static_cast<Owner*>(owner)->*kMember;
                           if (value) {
                             member = static_cast<Value>(*value);
                           } else if constexpr (kOptional) {
                             member.reset();
                           }
                         }};
  if constexpr (std::is_enum_v<Value>) {
    field.choices = [] { return names_of(Value{}); };
    field.parse_choice = [](std::string_view what,
                            std::string_view text) -> absl::StatusOr<double> {
      GRPOJIT_ASSIGN_OR_RETURN(const Value choice, parse_name<Value>(what, text));
      return static_cast<double>(choice);
    };
  }
  return field;
}

template <auto kMember>
inline constexpr SettingField kFieldOf = describe_member<kMember>(kMember);

}  // namespace grpojit
