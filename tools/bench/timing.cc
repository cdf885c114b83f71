#include "tools/bench/timing.h"

#include <algorithm>

#include "lib/base/errors.h"

namespace grpojit::tools {

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

absl::StatusOr<PairedTimes> time_against_floor(jit::Device& device,
                                               const std::function<absl::Status()>& work,
                                               const std::function<absl::Status()>& floor,
                                               int rounds, double sample_seconds) {
  constexpr double kWarmUpSecondsPerRound = 0.02;
  struct Side {
    const std::function<absl::Status()>& run;
    int repeats = 1;
    std::vector<double> samples;
  } sides[] = {{floor}, {work}};
  const auto sample = [&](const Side& side) {
    return device.time(nullptr, [&] {
      for (int i = 0; i < side.repeats; ++i) GRPOJIT_RETURN_IF_ERROR(side.run());
      return absl::OkStatus();
    });
  };
  GRPOJIT_RETURN_IF_ERROR(floor());
  for (double warm = 0; warm < kWarmUpSecondsPerRound * rounds;) {
    for (Side& side : sides) {
      GRPOJIT_ASSIGN_OR_RETURN(const double seconds, sample(side));
      warm += seconds;
      side.repeats =
          static_cast<int>(std::clamp(sample_seconds * side.repeats / seconds, 1.0, 1000.0));
    }
  }
  for (int round = 0; round < rounds; ++round) {
    for (Side& side : sides) {
      GRPOJIT_ASSIGN_OR_RETURN(const double seconds, sample(side));
      side.samples.push_back(seconds / side.repeats);
    }
  }
  return PairedTimes{median(sides[1].samples), median(sides[0].samples)};
}

}  // namespace grpojit::tools
