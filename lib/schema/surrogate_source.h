// Reads the text of a user's surrogate, as far as is needed before a compiler sees it.
#pragma once

#include <string_view>

#include "lib/base/errors.h"

namespace grpojit {

// Compilers recurse over an expression, so these bound the stack and the time that they take.
inline constexpr size_t kMaxSurrogateBytes = size_t{64} * 1024;
inline constexpr int kMaxSurrogateTokens = 2048;  // Words and symbols.
inline constexpr size_t kMaxSurrogateNesting = 64;

bool is_identifier(std::string_view text);

// Whether `word` stands in `source` as a whole identifier, outside comments.
bool mentions(std::string_view source, std::string_view word);

// Returns the source without its byte order mark, or says why it cannot be compiled.
absl::StatusOr<std::string_view> check_surrogate_source(std::string_view source);

}  // namespace grpojit
