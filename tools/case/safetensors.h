// The safetensors container: a header's length, a JSON header, then the tensors' bytes.
#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <string_view>

#include "tools/case/array.h"

namespace grpojit::tools {

inline constexpr size_t kMaxHeaderBytes = size_t{1} << 20;

struct TensorFile {
  Arrays tensors;
  std::map<std::string, std::string> metadata;
};

// With `file_bytes`, `bytes` is only the start of a file of that size. All is checked as usual, and
// the tensors come without their bytes.
absl::StatusOr<TensorFile> decode_safetensors(std::string_view bytes,
                                              std::optional<size_t> file_bytes = {});
std::string encode_safetensors(const TensorFile& file);

}  // namespace grpojit::tools
