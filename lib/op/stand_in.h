#pragma once

#include "lib/op/kernel_set.h"

namespace grpojit::op {

class Scratch;

// A call like the caller's, on made-up data. The tuner may run it as often as it likes.
class StandIn {
 public:
  virtual ~StandIn() = default;
  virtual int tokens() const = 0;
  // Takes its memory. It is called twice, and the first time only measures.
  virtual void place(Scratch& scratch) = 0;
  // Every run after the first must write the same bytes.
  virtual absl::Status run(const KernelSet& kernels, jit::Device& device, jit::Stream stream) = 0;
};

enum class Scale : uint8_t {
  kMiniature,  // Some megabytes: enough to check the kernels' results.
  kFull,       // Large enough to time them too.
};

}  // namespace grpojit::op
