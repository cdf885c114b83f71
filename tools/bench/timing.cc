#include "tools/bench/timing.h"

#include <algorithm>

#include "lib/base/errors.h"

namespace grpojit::tools {
namespace {

constexpr double kWarmUpSecondsPerRound = 0.02;

constexpr const char* kProductNames[] = {"library logits product", "library hidden product",
                                         "library weight product"};

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

}  // namespace

absl::StatusOr<PairedTimes> time_against_floor(jit::Device& device,
                                               const std::function<absl::Status()>& work,
                                               const std::function<absl::Status()>& floor,
                                               int rounds, double sample_seconds) {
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

absl::StatusOr<std::vector<jit::KernelHandle>> ProfilingDevice::load(
    const std::string& binary, std::span<const char* const> names, int shared_bytes) {
  GRPOJIT_ASSIGN_OR_RETURN(std::vector<jit::KernelHandle> kernels,
                           inner_.load(binary, names, shared_bytes));
  const std::lock_guard lock(names_mutex_);
  for (size_t i = 0; i < kernels.size(); ++i) names_[kernels[i]] = names[i];
  return kernels;
}

absl::Status ProfilingDevice::measure(const void* key, jit::Stream stream,
                                      absl::FunctionRef<absl::Status()> work) {
  auto found = std::ranges::find(totals_, key, &std::pair<const void*, Total>::first);
  Total& total = found != totals_.end() ? found->second : totals_.emplace_back(key, Total{}).second;
  ++total.launches;
  GRPOJIT_ASSIGN_OR_RETURN(const double seconds, inner_.time(stream, work));
  total.seconds += seconds;
  return absl::OkStatus();
}

absl::Status ProfilingDevice::launch(jit::KernelHandle kernel, const jit::LaunchShape& shape,
                                     const void* args, jit::Stream stream) {
  return measure(kernel, stream, [&] { return inner_.launch(kernel, shape, args, stream); });
}

absl::Status ProfilingDevice::multiply(const jit::Product& product, jit::Stream stream) {
  const char* name = kProductNames[product.transpose_b ? 0 : (product.transpose_a ? 2 : 1)];
  return measure(name, stream, [&] { return inner_.multiply(product, stream); });
}

std::vector<ProfilingDevice::Total> ProfilingDevice::take_totals() {
  std::vector<Total> totals;
  for (auto& [key, total] : std::exchange(totals_, {})) {
    total.name = names_.contains(key) ? names_[key] : static_cast<const char*>(key);
    totals.push_back(std::move(total));
  }
  return totals;
}

}  // namespace grpojit::tools
