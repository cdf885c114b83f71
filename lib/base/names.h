// Forgiving ways to read the names and sizes that users type. An enum takes part by having a
// `names_of` overload.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "lib/base/errors.h"

namespace grpojit {

using Names = std::span<const std::string_view>;

// The `name` of each row of a table.
template <const auto& kTable>
inline constexpr auto kNamesIn = [] {
  std::array<std::string_view, std::size(kTable)> names;
  std::ranges::transform(kTable, names.begin(), [](const auto& row) { return row.name; });
  return names;
}();

// Whether each row of a table stands at the index that its `id` gives.
template <typename Table>
constexpr bool is_indexed_by_id(const Table& table) {
  size_t index = 0;
  return std::ranges::all_of(
      table, [&](const auto& row) { return static_cast<size_t>(row.id) == index++; });
}

// The text of a file, without its byte order mark.
absl::StatusOr<std::string_view> utf8_text(std::string_view bytes);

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

absl::StatusOr<bool> parse_flag(std::string_view what, std::string_view text);

// A byte count, with an optional K, M, G or T for powers of 1024, as in "256MiB".
absl::StatusOr<size_t> parse_bytes(std::string_view what, std::string_view text);
std::string format_bytes(size_t bytes);

}  // namespace grpojit
