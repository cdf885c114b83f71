#pragma once

#include "lib/cuda/driver.h"

namespace grpojit::cuda {

// Lets calls that queue nothing run while some stream is being captured.
class CaptureSafeScope {
 public:
  explicit CaptureSafeScope(const Driver& driver) : driver_(driver) { exchange(); }
  ~CaptureSafeScope() { exchange(); }
  CaptureSafeScope(const CaptureSafeScope&) = delete;
  CaptureSafeScope& operator=(const CaptureSafeScope&) = delete;

 private:
  void exchange() { driver_.cuThreadExchangeStreamCaptureMode(&mode_); }

  const Driver& driver_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace grpojit::cuda
