#pragma once

#include "lib/jit/compiler.h"

namespace grpojit::cuda {

// Compiles cubins. It needs no GPU and no driver.
const jit::Compiler& nvrtc_compiler();

// Fails, with the cure, if it makes cubins that are too new for the driver.
absl::Status check_nvrtc_fits_driver();

// Its version, build and path.
absl::StatusOr<std::string> describe_nvrtc();

}  // namespace grpojit::cuda
