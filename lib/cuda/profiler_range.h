#pragma once

namespace grpojit::cuda {

// An NVTX range in the domain "grpojit", for Nsight. With no profiler attached it does nothing, and
// it loads no CUDA library.
class ProfilerRange {
 public:
  explicit ProfilerRange(const char* name);
  ~ProfilerRange();
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
};

}  // namespace grpojit::cuda
