#include "lib/schema/surrogate_source.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <map>
#include <span>
#include <utility>
#include <vector>

namespace grpojit {
namespace {

using SourceTokens = std::vector<std::string_view>;

bool is_word_character(char c) { return absl::ascii_isalnum(c) || c == '_'; }

// Removes and returns the next word, symbol or line end. Empty at the end of the source.
std::string_view take_token(std::string_view& source) {
  while (!source.empty()) {
    size_t skipped = source[0] != '\n' && absl::ascii_isspace(source[0]) ? 1 : 0;
    if (source.starts_with("//")) skipped = source.find('\n');
    if (source.starts_with("/*")) skipped = std::min(source.find("*/", 2), source.size()) + 2;
    if (source.starts_with("\\\n") || source.starts_with("\\\r\n")) skipped = source.find('\n') + 1;
    if (skipped == 0) break;
    source.remove_prefix(std::min(skipped, source.size()));
  }
  const size_t word = std::ranges::find_if_not(source, is_word_character) - source.begin();
  const std::string_view token = source.substr(0, std::max<size_t>(word, 1));
  source.remove_prefix(token.size());
  return token;
}

// Measures a source as the compiler will see it, since a few lines of macros can stand for
// millions of tokens.
class ExpandedSize {
 public:
  absl::Status check(std::string_view source) {
    SourceTokens code;
    for (std::string_view token; !(token = take_token(source)).empty();) {
      if (token == "#") {
        GRPOJIT_RETURN_IF_ERROR(take_directive(source));
      } else if (token != "\n") {
        code.push_back(token);
      }
    }
    return add(code, 1);
  }

 private:
  struct Macro {
    SourceTokens body;
    int64_t argument_copies = 1;  // The most times that it repeats an argument.
    bool expanding = false;
  };

  absl::Status take_directive(std::string_view& source) {
    SourceTokens line;
    for (std::string_view token; !(token = take_token(source)).empty() && token != "\n";)
      line.push_back(token);
    if (line.size() < 2) return absl::OkStatus();
    if (line[0].starts_with("include") || line[0] == "import" || line[0] == "embed") {
      return invalid("the surrogate has an #", line[0],
                     "; its source must hold all of its code, since that alone keys the cache");
    }
    if (line[0] != "define") return absl::OkStatus();
    const bool has_parameters =
        line.size() > 2 && line[2] == "(" && line[1].end() == line[2].begin();
    const auto parameters = line.begin() + 2;
    const auto body = has_parameters ? std::find(parameters, line.end(), ")") : parameters;
    Macro& macro = macros_[line[1]] = {
        .body = {body == line.end() || !has_parameters ? body : body + 1, line.end()}};
    for (const std::string_view parameter : std::span(parameters, body)) {
      if (parameter != "." && !is_identifier(parameter)) continue;
      macro.argument_copies = std::max<int64_t>(
          macro.argument_copies,
          std::ranges::count(macro.body, parameter == "." ? "__VA_ARGS__" : parameter));
    }
    return absl::OkStatus();
  }

  // NOLINTNEXTLINE(misc-no-recursion): each level counts a token, so the limit ends it.
  absl::Status add(const SourceTokens& tokens, int64_t copies) {
    std::vector<int64_t> enclosing;  // The `copies` outside each open bracket.
    int64_t argument_copies = 1;     // Of the macro whose name came just before.
    for (const std::string_view token : tokens) {
      total_ += copies;
      if (total_ > kMaxSurrogateTokens) {
        return invalid("the surrogate has more than ", kMaxSurrogateTokens,
                       " words and symbols, counting macros as they expand, and that is the limit");
      }
      if (token == "(" || token == "[" || token == "{") {
        if (enclosing.size() == kMaxSurrogateNesting) {
          return invalid("the surrogate's brackets nest more than ", kMaxSurrogateNesting,
                         " deep, and that is the limit");
        }
        enclosing.push_back(std::exchange(copies, copies * argument_copies));
      } else if (!enclosing.empty() && (token == ")" || token == "]" || token == "}")) {
        copies = enclosing.back();
        enclosing.pop_back();
      }
      argument_copies = 1;
      const auto found = macros_.find(token);
      if (found == macros_.end() || found->second.expanding) continue;
      Macro& macro = found->second;
      macro.expanding = true;
      GRPOJIT_RETURN_IF_ERROR(add(macro.body, copies));
      macro.expanding = false;
      argument_copies = macro.argument_copies;
    }
    return absl::OkStatus();
  }

  std::map<std::string_view, Macro> macros_;
  int64_t total_ = 0;
};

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
  if (source.starts_with("\xFF\xFE") || source.starts_with("\xFE\xFF") ||
      source.find('\0') != std::string_view::npos) {
    return invalid("the surrogate's source is not UTF-8; it may have been saved as UTF-16");
  }
  if (source.starts_with("\xEF\xBB\xBF")) source.remove_prefix(3);
  if (!mentions(source, "return")) return invalid("the surrogate's source returns nothing");
  GRPOJIT_RETURN_IF_ERROR(ExpandedSize().check(source));
  return source;
}

}  // namespace grpojit
