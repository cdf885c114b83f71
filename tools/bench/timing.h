// Times work on a device.
#pragma once

#include <functional>
#include <vector>

#include "lib/jit/device.h"

namespace grpojit::tools {

struct PairedTimes {
  double seconds = 0;
  double floor_seconds = 0;
};

double median(std::vector<double> values);

// Medians, after a warm-up. The two alternate, so that both see the same throttling.
absl::StatusOr<PairedTimes> time_against_floor(jit::Device& device,
                                               const std::function<absl::Status()>& work,
                                               const std::function<absl::Status()>& floor,
                                               int rounds, double sample_seconds);

}  // namespace grpojit::tools
