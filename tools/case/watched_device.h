#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "lib/base/errors.h"
#include "lib/jit/forwarding_device.h"

namespace grpojit::tools {

// Hands each launch and each product of the matrix library to a function, under its name.
class WatchedDevice final : public jit::ForwardingDevice {
 public:
  using Work = absl::FunctionRef<absl::Status()>;
  // It is called from the threads that launch, and must do the work.
  using Watch = std::function<absl::Status(const std::string& name, jit::Stream, Work)>;

  WatchedDevice(jit::Device& inner, Watch watch)
      : ForwardingDevice(inner), watch_(std::move(watch)) {}

  absl::StatusOr<std::vector<jit::KernelHandle>> load(const std::string& binary,
                                                      std::span<const char* const> names,
                                                      int shared_bytes) override {
    GRPOJIT_ASSIGN_OR_RETURN(std::vector<jit::KernelHandle> kernels,
                             inner_.load(binary, names, shared_bytes));
    const std::lock_guard lock(mutex_);
    for (size_t i = 0; i < kernels.size(); ++i) names_[kernels[i]] = names[i];
    return kernels;
  }

  absl::Status launch(jit::KernelHandle kernel, const jit::LaunchShape& shape, const void* args,
                      jit::Stream stream) override {
    std::unique_lock lock(mutex_);
    const std::string name = names_[kernel];
    lock.unlock();
    return watch_(name, stream, [&] { return inner_.launch(kernel, shape, args, stream); });
  }

  absl::Status multiply(const jit::Product& product, jit::Stream stream) override {
    const char* which =
        product.transpose_b ? "logits" : (product.transpose_a ? "weight" : "hidden");
    return watch_(concat("library ", which, " product"), stream,
                  [&] { return inner_.multiply(product, stream); });
  }

  // Read it only while nothing loads.
  const std::map<jit::KernelHandle, std::string>& loaded() const { return names_; }

 private:
  Watch watch_;
  std::mutex mutex_;
  std::map<jit::KernelHandle, std::string> names_;
};

}  // namespace grpojit::tools
