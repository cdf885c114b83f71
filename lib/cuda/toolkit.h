// Finds the CUDA toolkit's libraries.
#pragma once

#include <string_view>

#include "lib/base/shared_library.h"

namespace grpojit::cuda {

// Opens lib<stem>.so for CUDA 13 or 12: from $GRPOJIT_CUDA_LIB_DIR alone if that is set; else the
// one that the process has loaded, then the loader's path, $CUDA_HOME, /usr/local/cuda and the
// toolkit of the build.
absl::StatusOr<SharedLibrary> open_toolkit_library(std::string_view stem);

}  // namespace grpojit::cuda
