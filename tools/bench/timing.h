// Times work on a device.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "lib/jit/forwarding_device.h"

namespace grpojit::tools {

struct PairedTimes {
  double seconds = 0;
  double floor_seconds = 0;
};

// Medians, after a warm-up. The two alternate, so that both see the same throttling.
absl::StatusOr<PairedTimes> time_against_floor(jit::Device& device,
                                               const std::function<absl::Status()>& work,
                                               const std::function<absl::Status()>& floor,
                                               int rounds, double sample_seconds);

// Adds up the time of each kernel and library product that passes through it.
class ProfilingDevice final : public jit::ForwardingDevice {
 public:
  struct Total {
    std::string name;
    int launches = 0;
    double seconds = 0;
  };

  using ForwardingDevice::ForwardingDevice;

  absl::StatusOr<std::vector<jit::KernelHandle>> load(const std::string& binary,
                                                      std::span<const char* const> names,
                                                      int shared_bytes) override;
  absl::Status launch(jit::KernelHandle kernel, const jit::LaunchShape& shape, const void* args,
                      jit::Stream stream) override;
  absl::Status multiply(const jit::Product& product, jit::Stream stream) override;

  // In the order of first launch since the last call of this.
  std::vector<Total> take_totals();

 private:
  absl::Status measure(const void* key, jit::Stream stream, absl::FunctionRef<absl::Status()> work);

  std::mutex names_mutex_;
  std::map<const void*, std::string> names_;
  std::vector<std::pair<const void*, Total>> totals_;
};

}  // namespace grpojit::tools
