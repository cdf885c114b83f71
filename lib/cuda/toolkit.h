// Finds the CUDA toolkit's libraries.
#pragma once

#include <string>
#include <string_view>

#include "lib/base/shared_library.h"

namespace grpojit::cuda {

struct ToolkitPart {
  std::string_view stem;   // Of lib<stem>.so.
  std::string_view wheel;  // NVIDIA's, for CUDA 13.
};

inline constexpr ToolkitPart kNvrtcPart{"nvrtc", "nvidia-cuda-nvrtc"};
inline constexpr ToolkitPart kCublasLtPart{"cublasLt", "nvidia-cublas"};

// Opens the first copy that the driver can run, of CUDA 13 or 12. It looks in the folders of
// $GRPOJIT_CUDA_LIB_DIR alone if that is set; else in those of $GRPOJIT_CUDA_LIB_PATH, among what
// the process has loaded, on the loader's path, and in $CUDA_HOME, /usr/local/cuda and the toolkit
// of the build. A copy too new for the driver comes last: it can still compile for other machines.
absl::StatusOr<SharedLibrary> open_toolkit_library(const ToolkitPart& part);

// How to get a copy that this machine's driver can run.
std::string toolkit_cure(const ToolkitPart& part);

// Fails, with the cure, if the driver is too old for a copy of this major version.
absl::Status check_driver_runs(const ToolkitPart& part, int major);

}  // namespace grpojit::cuda
