// From a device's name, or a target, to its backend.
#pragma once

#include "grpojit/tensor.h"
#include "lib/jit/device.h"

namespace grpojit {

absl::StatusOr<jit::Device*> open_device(Device device);
const jit::Compiler& compiler_for(const Target& target);

}  // namespace grpojit
