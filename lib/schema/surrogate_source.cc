#include "lib/schema/surrogate_source.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>

#include <algorithm>

#include "lib/base/names.h"

namespace grpojit {
namespace {

bool is_word_character(char c) { return absl::ascii_isalnum(c) || c == '_'; }

// Removes and returns the next word or symbol. Empty at the end of the source.
std::string_view take_token(std::string_view& source) {
  while (!source.empty()) {
    size_t skipped = absl::ascii_isspace(source[0]) ? 1 : 0;
    if (source.starts_with("//")) skipped = source.find('\n');
    if (source.starts_with("/*")) skipped = std::min(source.find("*/", 2), source.size()) + 2;
    if (skipped == 0) break;
    source.remove_prefix(std::min(skipped, source.size()));
  }
  const size_t word = std::ranges::find_if_not(source, is_word_character) - source.begin();
  const std::string_view token = source.substr(0, std::max<size_t>(word, 1));
  source.remove_prefix(token.size());
  return token;
}

absl::Status check_tokens(std::string_view source) {
  int tokens = 0;
  size_t depth = 0;
  for (std::string_view token; !(token = take_token(source)).empty();) {
    // The cache could not see an included file change, and a macro could stand for any amount.
    if (token == "#" || (token == "%" && source.starts_with(':'))) {
      return invalid("the surrogate has #", take_token(source),
                     ", and preprocessor directives are refused; paste included code in, write a "
                     "macro as a constant or a lambda, and start a comment with //");
    }
    if (++tokens > kMaxSurrogateTokens) {
      return invalid("the surrogate has more than ", kMaxSurrogateTokens,
                     " words and symbols, and that is the limit");
    }
    if (depth > 0 && (token == ")" || token == "]" || token == "}")) --depth;
    if ((token == "(" || token == "[" || token == "{") && ++depth > kMaxSurrogateNesting) {
      return invalid("the surrogate's brackets nest more than ", kMaxSurrogateNesting,
                     " deep, and that is the limit");
    }
  }
  return absl::OkStatus();
}

}  // namespace

bool is_identifier(std::string_view text) {
  return !text.empty() && !absl::ascii_isdigit(text[0]) &&
         std::ranges::all_of(text, is_word_character);
}

bool mentions(std::string_view source, std::string_view word) {
  if (source.find(word) == std::string_view::npos) return false;
  while (!source.empty()) {
    if (take_token(source) == word) return true;
  }
  return false;
}

absl::StatusOr<std::string_view> check_surrogate_source(std::string_view source) {
  if (source.size() > kMaxSurrogateBytes) {
    return invalid("the surrogate has ", source.size(), " bytes, and the limit is ",
                   kMaxSurrogateBytes);
  }
  absl::StatusOr<std::string_view> text = utf8_text(source);
  if (!text.ok()) return invalid("the surrogate's source: ", text.status().message());
  // Compilers differ in whether one ends a comment.
  if (absl::StrContains(absl::StrReplaceAll(for_abseil(*text), {{"\r\n", ""}}), '\r'))
    return invalid(
        "the surrogate's source has lines that end in CR alone; save it with LF or CRLF");
  if (!mentions(*text, "return")) return invalid("the surrogate's source returns nothing");
  GRPOJIT_RETURN_IF_ERROR(check_tokens(*text));
  return text;
}

}  // namespace grpojit
