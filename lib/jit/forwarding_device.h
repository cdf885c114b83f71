#pragma once

#include "lib/jit/device.h"

namespace grpojit::jit {

// Passes everything on. Derive from it to watch or time what a call queues.
class ForwardingDevice : public Device {
 public:
  explicit ForwardingDevice(Device& inner) : inner_(inner) {}

  const DeviceInfo& info() const override { return inner_.info(); }
  const Compiler& compiler() const override { return inner_.compiler(); }
  absl::Status enter(Stream stream, absl::FunctionRef<absl::Status()> body) override {
    return inner_.enter(stream, body);
  }
  absl::StatusOr<std::vector<KernelHandle>> load(const std::string& binary,
                                                 std::span<const char* const> names,
                                                 int shared_bytes) override {
    return inner_.load(binary, names, shared_bytes);
  }
  absl::Status launch(KernelHandle kernel, const LaunchShape& shape, const void* args,
                      Stream stream) override {
    return inner_.launch(kernel, shape, args, stream);
  }
  Partition partition(Stream stream) override { return inner_.partition(stream); }
  int clusters_at_once(KernelHandle kernel, const LaunchShape& shape, Stream stream) override {
    return inner_.clusters_at_once(kernel, shape, stream);
  }
  absl::Status prepare_products() override { return inner_.prepare_products(); }
  absl::Status multiply(const Product& product, Stream stream) override {
    return inner_.multiply(product, stream);
  }
  absl::Status encode_tensor_map(const Matrix& matrix, int box_rows, abi::TensorMap& map) override {
    return inner_.encode_tensor_map(matrix, box_rows, map);
  }
  absl::StatusOr<void*> allocate(size_t bytes, Stream stream) override {
    return inner_.allocate(bytes, stream);
  }
  absl::Status release(void* memory, Stream stream) override {
    return inner_.release(memory, stream);
  }
  absl::Status copy(void* destination, const void* source, size_t bytes, Stream stream) override {
    return inner_.copy(destination, source, bytes, stream);
  }
  absl::Status fill(void* destination, uint8_t byte, size_t bytes, Stream stream) override {
    return inner_.fill(destination, byte, bytes, stream);
  }
  absl::Status synchronize(Stream stream) override { return inner_.synchronize(stream); }
  bool is_capturing(Stream stream) override { return inner_.is_capturing(stream); }
  std::unique_ptr<Stopwatch> stopwatch(Stream stream) override { return inner_.stopwatch(stream); }
  absl::Status aside(absl::FunctionRef<absl::Status(Stream)> body) override {
    return inner_.aside(body);
  }

 protected:
  Device& inner_;
};

}  // namespace grpojit::jit
