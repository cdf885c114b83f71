#pragma once

#include <absl/strings/str_join.h>

#include <map>
#include <mutex>
#include <set>

#include "lib/base/errors.h"
#include "lib/jit/forwarding_device.h"

namespace grpojit::tools {

// Notes which kernels were loaded, and which of them ran.
class CoverageDevice final : public jit::ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  absl::StatusOr<std::vector<jit::KernelHandle>> load(const std::string& binary,
                                                      std::span<const char* const> names,
                                                      int shared_bytes) override {
    GRPOJIT_ASSIGN_OR_RETURN(std::vector<jit::KernelHandle> kernels,
                             inner_.load(binary, names, shared_bytes));
    const std::lock_guard lock(mutex_);
    for (size_t i = 0; i < kernels.size(); ++i) not_run_.insert(names_[kernels[i]] = names[i]);
    return kernels;
  }

  absl::Status launch(jit::KernelHandle kernel, const jit::LaunchShape& shape, const void* args,
                      jit::Stream stream) override {
    {
      const std::lock_guard lock(mutex_);
      run_.insert(names_[kernel]);
    }
    return inner_.launch(kernel, shape, args, stream);
  }

  size_t run_count() const { return run_.size(); }
  std::string not_run() {
    for (const std::string& name : run_) not_run_.erase(name);
    return absl::StrJoin(not_run_, ", ");
  }

 private:
  std::mutex mutex_;
  std::map<jit::KernelHandle, std::string> names_;
  std::set<std::string> not_run_;
  std::set<std::string> run_;
};

}  // namespace grpojit::tools
