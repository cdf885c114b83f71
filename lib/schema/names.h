// The names that users type for enums, and forgiving ways to read them.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "grpojit/operations.h"
#include "grpojit/plan.h"
#include "lib/base/errors.h"

namespace grpojit {

using Names = std::span<const std::string_view>;

// Each list is in the order of its enum's values.
Names names_of(DType /*type*/);
Names names_of(LossType /*type*/);
Names names_of(Aggregation /*type*/);
Names names_of(ImportanceSamplingLevel /*type*/);
Names names_of(KlEstimator /*type*/);
Names names_of(AdvantageEstimator /*type*/);
Names names_of(Route /*type*/);
Names names_of(Autotune /*type*/);

// Lower case, without surrounding space, and with `_` for `-`.
std::string normalise_name(std::string_view text);

// The error says what `text` was meant to be, and suggests the nearest name.
absl::StatusOr<size_t> find_name(std::string_view what, std::string_view text, Names names);

template <typename Enum>
bool is_named(Enum value) {
  return static_cast<size_t>(value) < names_of(value).size();
}

template <typename Enum>
std::string_view name_of(Enum value) {
  return is_named(value) ? names_of(value)[static_cast<size_t>(value)] : "unknown";
}

template <typename Enum>
absl::StatusOr<Enum> parse_name(std::string_view what, std::string_view text) {
  GRPOJIT_ASSIGN_OR_RETURN(const size_t index, find_name(what, text, names_of(Enum{})));
  return static_cast<Enum>(index);
}

template <>
absl::StatusOr<LossType> parse_name<LossType>(std::string_view what, std::string_view text);

// The dtypes that logits and heads may have, also as PyTorch spells them.
absl::StatusOr<DType> parse_model_dtype(std::string_view what, std::string_view text);

// A byte count, with an optional K, M, G or T for powers of 1024, as in "256MiB".
absl::StatusOr<size_t> parse_bytes(std::string_view what, std::string_view text);
std::string format_bytes(size_t bytes);

}  // namespace grpojit
