#pragma once

#include "lib/host/plugin.h"
#include "lib/jit/compiler.h"

namespace grpojit::host {

// Opens $GRPOJIT_HOST_PLUGIN, or the plugin that lies with the library.
absl::StatusOr<const Plugin*> plugin();

// Compiles object files for the CPU.
const jit::Compiler& host_compiler();

}  // namespace grpojit::host
