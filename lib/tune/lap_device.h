#pragma once

#include <algorithm>

#include "lib/base/errors.h"
#include "lib/jit/forwarding_device.h"
#include "lib/tune/race.h"

namespace grpojit::tune {

// Times each family of a call, with a mark on each side of every launch.
class LapDevice final : public jit::ForwardingDevice {
 public:
  LapDevice(jit::Device& inner, kernels::KernelSet kernels, jit::Stream stream)
      : ForwardingDevice(inner), kernels_(std::move(kernels)), watch_(inner.stopwatch(stream)) {}

  absl::Status launch(jit::KernelHandle kernel, const jit::LaunchShape& shape, const void* args,
                      jit::Stream stream) override {
    const auto owner = std::ranges::find_if(kernels_.families, [&](const auto& family) {
      return std::ranges::count(family.kernels, kernel) > 0;
    });
    return timed(owner - kernels_.families.begin(),
                 [&] { return inner_.launch(kernel, shape, args, stream); });
  }

  // The library's products count as the matrix family's, which has nothing to tune.
  absl::Status multiply(const jit::Product& product, jit::Stream stream) override {
    return timed(static_cast<size_t>(kernels::Family::kMatrix),
                 [&] { return inner_.multiply(product, stream); });
  }

  const kernels::KernelSet& kernels() const { return kernels_; }
  bool finished() { return watch_->finished(); }
  // Waits until it has.
  absl::StatusOr<FamilySeconds> totals() {
    GRPOJIT_ASSIGN_OR_RETURN(const std::vector<double> laps, watch_->laps());
    FamilySeconds seconds{};
    for (size_t i = 0; i < launched_.size(); ++i) seconds.at(launched_[i]) += laps.at(2 * i);
    return seconds;
  }

 private:
  absl::Status timed(size_t family, absl::FunctionRef<absl::Status()> work) {
    launched_.push_back(family);
    GRPOJIT_RETURN_IF_ERROR(watch_->mark());
    GRPOJIT_RETURN_IF_ERROR(work());
    return watch_->mark();
  }

  kernels::KernelSet kernels_;
  std::unique_ptr<jit::Stopwatch> watch_;
  std::vector<size_t> launched_;
};

}  // namespace grpojit::tune
