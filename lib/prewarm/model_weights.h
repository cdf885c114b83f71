#pragma once

#include <absl/status/statusor.h>

#include <filesystem>

#include "grpojit/tensor.h"

namespace grpojit {

// The dtype that Transformers infers from the safetensors weights in a model's folder: the one that
// their index names, or else that of the first file's first floating tensor. It reads only headers.
absl::StatusOr<DType> dtype_of_weights(const std::filesystem::path& folder);

}  // namespace grpojit
