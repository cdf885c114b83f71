#pragma once

#include <absl/status/statusor.h>

#include "lib/jit/device.h"

namespace grpojit::cuda {

// The error says why there is none: no driver, or one that does not start.
absl::StatusOr<int> device_count();

// Such as "13.0".
absl::StatusOr<std::string> driver_version();

absl::StatusOr<jit::Device*> open_device(int ordinal);

}  // namespace grpojit::cuda
