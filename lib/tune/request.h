// All that the tuner knows of a call.
#pragma once

#include <functional>
#include <memory>

#include "lib/kernels/kernel_set.h"

namespace grpojit::tune {

class Scratch;

// A call like the caller's, on made-up data. The tuner may run it as often as it likes.
class StandIn {
 public:
  virtual ~StandIn() = default;
  virtual int tokens() const = 0;
  // Takes its memory. It is called twice, and the first time only measures.
  virtual void place(Scratch& scratch) = 0;
  // Every run after the first must write the same bytes.
  virtual absl::Status run(const kernels::KernelSet& kernels, jit::Device& device,
                           jit::Stream stream) = 0;
};

enum class Scale : uint8_t {
  kMiniature,  // Some megabytes: enough to check the kernels' results.
  kFull,       // Large enough to time them too.
};

struct Request {
  const Problem& problem;
  Route route;
  int tokens;
  int tokens_at_once;  // That go through the heavy kernels together.
  Autotune autotune;
  jit::Device& device;
  Launch launch;       // The call has not begun, so a stand-in may borrow its workspace.
  size_t spare_bytes;  // What `workspace_limit` leaves beside the call's own buffers.
  std::function<absl::StatusOr<std::unique_ptr<StandIn>>(Scale)> stand_in;

  bool can_be_timed() const { return tokens > 0 && !device.is_capturing(launch.stream); }
};

}  // namespace grpojit::tune
