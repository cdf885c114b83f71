#pragma once

#include "lib/cuda/driver.h"
#include "lib/jit/device.h"

namespace grpojit::cuda {

// Describes a bf16 matrix to TMA, for swizzled boxes of `box_rows` rows, abi::kBoxSide wide.
absl::Status encode_tensor_map(const Driver& cu, const Target& target, const jit::Matrix& matrix,
                               int box_rows, abi::TensorMap& map);

}  // namespace grpojit::cuda
