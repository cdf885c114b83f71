#include "lib/base/names.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/strip.h>
#include <llvm/Support/JSON.h>

#include <algorithm>
#include <cmath>

namespace grpojit {

absl::StatusOr<std::string_view> utf8_text(std::string_view bytes) {
  llvm::StringRef text(bytes);
  text.consume_front("\xef\xbb\xbf");
  if (llvm::json::isUTF8(text) && !text.contains('\0')) return std::string_view(text);
  return invalid(
      "it is not UTF-8 text; if it was saved as UTF-16 or in a code page, save it as UTF-8");
}

std::string normalise_name(std::string_view text) {
  std::string name = absl::AsciiStrToLower(absl::StripAsciiWhitespace(for_abseil(text)));
  std::ranges::replace(name, '-', '_');
  return name;
}

absl::StatusOr<size_t> find_name(std::string_view what, std::string_view text, Names names) {
  // A name that is spelt exactly costs no allocation.
  auto found = std::ranges::find(names, text);
  if (found != names.end()) return found - names.begin();
  const std::string name = normalise_name(text);
  found = std::ranges::find(names, name);
  if (found != names.end()) return found - names.begin();
  constexpr size_t kLongestShown = 80;
  const llvm::StringRef typed = llvm::StringRef(name).take_front(kLongestShown);
  const auto distance = [&](std::string_view known) { return typed.edit_distance(known); };
  std::string message =
      concat("unknown ", what, " '", text.substr(0, kLongestShown), "'; did you mean '",
             *std::ranges::min_element(names, {}, distance), "'?");
  constexpr size_t kMostListed = 12;
  if (names.size() <= kMostListed) {
    message += " The choices are";
    for (const std::string_view known : names) message += concat(" ", known, ",");
    message.back() = '.';
  }
  return absl::InvalidArgumentError(message);
}

absl::StatusOr<bool> parse_flag(std::string_view what, std::string_view text) {
  if (bool flag = false; absl::SimpleAtob(normalise_name(text), &flag)) return flag;
  return invalid(what, " is '", text.substr(0, 80), "'; wanted true or false, or 1 or 0");
}

absl::StatusOr<size_t> parse_bytes(std::string_view what, std::string_view text) {
  const std::string lower = absl::AsciiStrToLower(absl::StripAsciiWhitespace(for_abseil(text)));
  absl::string_view number = lower;
  if (!absl::ConsumeSuffix(&number, "ib")) absl::ConsumeSuffix(&number, "b");
  int shift = 0;
  const size_t unit =
      number.empty() ? std::string::npos : std::string_view("kmgt").find(number.back());
  if (unit != std::string::npos) {
    shift = 10 * static_cast<int>(unit + 1);
    number.remove_suffix(1);
  }
  double value = 0;
  // Bytes have no fractions, so the point in 65.536 would separate thousands.
  if (!absl::SimpleAtod(number, &value) || !(value >= 0 && std::ldexp(value, shift) < 0x1p63) ||
      (shift == 0 && absl::StrContains(number, '.') && !absl::StrContains(number, 'e'))) {
    return invalid(what, " is '", text, "'; wanted a size such as 1048576, 256MiB or 2G");
  }
  return static_cast<size_t>(std::ldexp(value, shift));
}

std::string format_bytes(size_t bytes) {
  if (bytes < 1024) return concat(bytes, " B");
  auto value = static_cast<double>(bytes) / 1024;
  const char* unit = "KMGT";
  for (; value >= 1024 && unit[1] != '\0'; ++unit) value /= 1024;
  return absl::StrFormat("%.1f %ciB", value, *unit);
}

}  // namespace grpojit
