#include "lib/core/json.h"

#include <llvm/Support/ConvertUTF.h>

#include "lib/core/errors.h"

namespace grpojit {
namespace {

bool nests_too_deeply(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (in_string) {
      if (c == '\\') ++i;
      in_string = c != '"';
    } else if (c == '"') {
      in_string = true;
    } else if (c == '[' || c == '{') {
      if (++depth > kMaxJsonDepth) return true;
    } else if (c == ']' || c == '}') {
      --depth;
    }
  }
  return false;
}

}  // namespace

absl::StatusOr<llvm::json::Value> parse_json(std::string_view text) {
  // PowerShell saves UTF-16.
  std::string converted;
  const llvm::ArrayRef<char> bytes(text.data(), text.size());
  if (llvm::hasUTF16ByteOrderMark(bytes) && text.size() % 2 == 0 &&
      llvm::convertUTF16ToUTF8String(bytes, converted)) {
    text = converted;
  }
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  if (nests_too_deeply(text)) return invalid("its JSON nests more than ", kMaxJsonDepth, " deep");
  llvm::Expected<llvm::json::Value> value = llvm::json::parse(text);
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
