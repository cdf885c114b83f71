#pragma once

#include <absl/status/statusor.h>
#include <llvm/Support/JSON.h>

#include <string>
#include <string_view>

namespace grpojit {

inline constexpr int kMaxJsonDepth = 32;

// Takes UTF-8, and refuses deep nesting before the parser can recurse into it. NaN,
// Infinity and -Infinity become those strings.
absl::StatusOr<llvm::json::Value> parse_json(std::string_view text);

// With keys in order. `indent` 0 gives one line.
std::string format_json(const llvm::json::Value& value, unsigned indent = 0);

}  // namespace grpojit
