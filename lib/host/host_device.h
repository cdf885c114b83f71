#pragma once

#include "lib/jit/device.h"

namespace grpojit::host {

// The CPU. Its plugin is opened when a kernel is first loaded.
jit::Device& host_device();

}  // namespace grpojit::host
