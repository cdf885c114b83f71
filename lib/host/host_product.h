#pragma once

#include "lib/host/plugin.h"
#include "lib/jit/device.h"

namespace grpojit::host {

// The BLAS has no 16-bit types, so those pass through the scratch memory a tile at a time.
absl::Status multiply_on_host(const Plugin& plugin, const jit::Product& product);

}  // namespace grpojit::host
