#include "lib/cuda/event_stopwatch.h"

#include "lib/base/errors.h"
#include "lib/cuda/capture_safe_scope.h"

namespace grpojit::cuda {

EventStopwatch::~EventStopwatch() {
  for (CUevent event : events_) cu_.cuEventDestroy(event);
}

absl::Status EventStopwatch::mark() {
  CUevent event = nullptr;
  GRPOJIT_RETURN_IF_ERROR(
      cu_.check(cu_.cuEventCreate(&event, CU_EVENT_DEFAULT), "making an event"));
  events_.push_back(event);
  return cu_.check(cu_.cuEventRecord(event, stream_), "timing");
}

bool EventStopwatch::finished() {
  const CaptureSafeScope scope(cu_);
  return events_.empty() || cu_.cuEventQuery(events_.back()) != CUDA_ERROR_NOT_READY;
}

absl::StatusOr<std::vector<double>> EventStopwatch::laps() {
  const CaptureSafeScope scope(cu_);
  std::vector<double> laps;
  if (events_.empty()) return laps;
  GRPOJIT_RETURN_IF_ERROR(cu_.check(cu_.cuEventSynchronize(events_.back()), "work on the stream"));
  for (size_t i = 1; i < events_.size(); ++i) {
    float milliseconds = 0;
    GRPOJIT_RETURN_IF_ERROR(
        cu_.check(cu_.cuEventElapsedTime(&milliseconds, events_[i - 1], events_[i]), "timing"));
    laps.push_back(milliseconds / 1e3);
  }
  return laps;
}

}  // namespace grpojit::cuda
