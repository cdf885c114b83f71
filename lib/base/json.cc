#include "lib/base/json.h"

#include "lib/base/names.h"

namespace grpojit {
namespace {

// Also quotes NaN and the infinities, which Python writes bare although JSON has none.
absl::StatusOr<std::string> check_nesting(std::string_view text) {
  std::string plain;
  int depth = 0;
  bool in_string = false;
  while (!text.empty()) {
    const char c = text.front();
    size_t length = in_string && c == '\\' ? std::min<size_t>(2, text.size()) : 1;
    std::string_view quote;
    if (c == '"') {
      in_string = !in_string;
    } else if (!in_string) {
      if ((c == '[' || c == '{') && ++depth > kMaxJsonDepth)
        return invalid("its JSON nests more than ", kMaxJsonDepth, " deep");
      if (c == ']' || c == '}') --depth;
      for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
        if (!text.starts_with(word)) continue;
        length = word.size();
        quote = "\"";
      }
    }
    plain.append(quote).append(text.substr(0, length)).append(quote);
    text.remove_prefix(length);
  }
  return plain;
}

}  // namespace

absl::StatusOr<llvm::json::Value> parse_json(std::string_view text) {
  GRPOJIT_ASSIGN_OR_RETURN(text, utf8_text(text));
  GRPOJIT_ASSIGN_OR_RETURN(const std::string plain, check_nesting(text));
  llvm::Expected<llvm::json::Value> value = llvm::json::parse(plain);
  if (!value) return invalid("it is not JSON: ", llvm::toString(value.takeError()));
  return std::move(*value);
}

std::string format_json(const llvm::json::Value& value, unsigned indent) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  llvm::json::OStream(stream, indent).value(value);
  return text;
}

}  // namespace grpojit
