#pragma once

#include "lib/cuda/driver.h"
#include "lib/jit/device.h"

namespace grpojit::cuda {

class EventStopwatch final : public jit::Stopwatch {
 public:
  EventStopwatch(const Driver& driver, CUstream stream) : cu_(driver), stream_(stream) {}
  ~EventStopwatch() override;
  EventStopwatch(const EventStopwatch&) = delete;
  EventStopwatch& operator=(const EventStopwatch&) = delete;

  absl::Status mark() override;
  bool finished() override;
  absl::StatusOr<std::vector<double>> laps() override;

 private:
  const Driver& cu_;
  CUstream stream_;
  std::vector<CUevent> events_;
};

}  // namespace grpojit::cuda
