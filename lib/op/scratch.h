// The memory of a stand-in. It makes up the inputs, and digests the outputs.
#pragma once

#include "cache/key.h"
#include "lib/op/kernel_set.h"

namespace grpojit::op {

extern const FamilyInfo kScratchFamily;

class Scratch {
 public:
  // With no `memory` it only counts bytes. `kernels` is the scratch family.
  Scratch(char* memory, LoadedFamily kernels, jit::Device& device, jit::Stream stream);

  // A guard band follows each buffer.
  Buffer take(size_t bytes);
  abi::Field matrix(int64_t rows, int64_t columns, DType dtype);
  abi::Field random(int64_t rows, int64_t columns, DType dtype, float low, float high);
  // Take it after the inputs: whatever is taken later is an output.
  Buffer workspace(size_t bytes);

  size_t bytes() const { return used_; }
  const absl::Status& status() const { return status_; }

  // Fills the workspace and the outputs with NaN.
  absl::Status poison();
  // Of the outputs and their guard bands. It waits for the stream.
  absl::StatusOr<cache::Key> digest();
  // Queues a read of all of `buffer`.
  absl::Status read(const Buffer& buffer);

 private:
  template <typename Args>
  absl::Status launch(const Kernel<Args>& kernel, const Args& args);

  char* memory_;
  LoadedFamily kernels_;
  jit::Device& device_;
  jit::Stream stream_;
  size_t used_ = 0;
  size_t workspace_begin_ = 0;
  size_t outputs_begin_ = 0;
  Buffer hashes_;
  absl::Status status_;
};

}  // namespace grpojit::op
