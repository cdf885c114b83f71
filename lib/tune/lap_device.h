#pragma once

#include <algorithm>

#include "lib/base/errors.h"
#include "lib/jit/forwarding_device.h"
#include "lib/tune/race.h"

namespace grpojit::tune {

// Times each family of a call, with a mark on each side of every launch.
class LapDevice final : public jit::ForwardingDevice {
 public:
  LapDevice(jit::Device& inner, op::KernelSet kernels, jit::Stream stream)
      : ForwardingDevice(inner), kernels_(std::move(kernels)), watch_(inner.stopwatch(stream)) {}

  absl::Status launch(jit::KernelHandle kernel, const jit::LaunchShape& shape, const void* args,
                      jit::Stream stream) override {
    const auto owner = std::ranges::find_if(kernels_, [&](const auto& loaded) {
      return std::ranges::count(loaded.second.kernels, kernel) > 0;
    });
    return timed(owner->first, [&] { return inner_.launch(kernel, shape, args, stream); });
  }

  // The library's products are of no family, and count towards the call's time.
  absl::Status multiply(const jit::Product& product, jit::Stream stream) override {
    return timed(op::Family(), [&] { return inner_.multiply(product, stream); });
  }

  const op::KernelSet& kernels() const { return kernels_; }
  bool finished() { return watch_->finished(); }
  // Waits until it has.
  absl::StatusOr<FamilySeconds> totals() {
    GRPOJIT_ASSIGN_OR_RETURN(const std::vector<double> laps, watch_->laps());
    FamilySeconds seconds;
    for (size_t i = 0; i < launched_.size(); ++i) seconds[launched_[i]] += laps.at(2 * i);
    return seconds;
  }

 private:
  absl::Status timed(op::Family family, absl::FunctionRef<absl::Status()> work) {
    launched_.push_back(family);
    GRPOJIT_RETURN_IF_ERROR(watch_->mark());
    GRPOJIT_RETURN_IF_ERROR(work());
    return watch_->mark();
  }

  op::KernelSet kernels_;
  std::unique_ptr<jit::Stopwatch> watch_;
  std::vector<op::Family> launched_;
};

}  // namespace grpojit::tune
