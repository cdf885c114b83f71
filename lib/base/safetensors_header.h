// The start of a safetensors file: the header's length in eight bytes, then the header as JSON.
#pragma once

#include "lib/base/json.h"

namespace grpojit {

inline constexpr size_t kSafetensorsLengthBytes = 8;

struct SafetensorsHeader {
  llvm::json::Object entries;  // The tensors by name, and "__metadata__".
  size_t data_start = 0;
};

// `bytes` may be only the file's first kSafetensorsLengthBytes + `limit`.
absl::StatusOr<SafetensorsHeader> parse_safetensors_header(std::string_view bytes, size_t limit);

}  // namespace grpojit
