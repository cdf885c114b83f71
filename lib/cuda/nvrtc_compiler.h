#pragma once

#include "lib/jit/compiler.h"

namespace grpojit::cuda {

// Compiles cubins. It needs no GPU and no driver.
const jit::Compiler& nvrtc_compiler();

// Its version, build and path.
absl::StatusOr<std::string> describe_nvrtc();

}  // namespace grpojit::cuda
