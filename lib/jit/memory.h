#pragma once

#include <absl/status/statusor.h>

#include <memory>

#include "lib/jit/device.h"

namespace grpojit::jit {

// Owns memory on a device. Each function enters the device itself, and copies wait for `stream`.
class Memory {
 public:
  Memory() = default;
  static absl::StatusOr<Memory> allocate(Device& device, size_t bytes, Stream stream = nullptr);

  char* data() const { return data_.get(); }
  size_t bytes() const { return bytes_; }

  absl::Status fill(uint8_t byte) const;
  // Each copies all `bytes()`.
  absl::Status upload(const void* source) const;
  absl::Status download(void* destination) const;

 private:
  struct Release {
    Device* device;
    Stream stream;
    void operator()(char* data) const;
  };

  absl::Status copy(void* destination, const void* source) const;

  std::unique_ptr<char, Release> data_{nullptr, Release{nullptr, nullptr}};
  size_t bytes_ = 0;
};

}  // namespace grpojit::jit
