// Matrix products by cuBLASLt, opened on first need.
#pragma once

#include <absl/status/statusor.h>

#include <string>

#include "lib/jit/device.h"

namespace grpojit::cuda {

// Its version and path. This needs no GPU.
absl::StatusOr<std::string> describe_cublaslt();

// A handle for the current context. Thread-safe, and never destroyed.
class Cublaslt {
 public:
  static absl::StatusOr<Cublaslt> create();

  // `partitioned` says that the stream is a green context's.
  absl::Status multiply(const jit::Product& product, jit::Stream stream, bool partitioned) const;

 private:
  explicit Cublaslt(void* handle) : handle_(handle) {}

  void* handle_;
};

}  // namespace grpojit::cuda
