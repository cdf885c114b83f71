#include "lib/jit/memory.h"

#include "lib/base/errors.h"

namespace grpojit::jit {

void Memory::Release::operator()(char* data) const {
  device->enter(stream, [&] { return device->release(data, stream); }).IgnoreError();
}

absl::StatusOr<Memory> Memory::allocate(Device& device, size_t bytes, Stream stream) {
  Memory memory;
  if (bytes == 0) return memory;
  GRPOJIT_RETURN_IF_ERROR(device.enter(stream, [&]() -> absl::Status {
    GRPOJIT_ASSIGN_OR_RETURN(void* data, device.allocate(bytes, stream));
    memory.data_ = {static_cast<char*>(data), Release{&device, stream}};
    return absl::OkStatus();
  }));
  memory.bytes_ = bytes;
  return memory;
}

absl::Status Memory::fill(uint8_t byte) const {
  if (bytes_ == 0) return absl::OkStatus();
  const Release& on = data_.get_deleter();
  return on.device->enter(on.stream,
                          [&] { return on.device->fill(data(), byte, bytes_, on.stream); });
}

absl::Status Memory::copy(void* destination, const void* source) const {
  if (bytes_ == 0) return absl::OkStatus();
  const Release& on = data_.get_deleter();
  return on.device->enter(on.stream, [&] {
    GRPOJIT_RETURN_IF_ERROR(on.device->copy(destination, source, bytes_, on.stream));
    return on.device->synchronize(on.stream);
  });
}

absl::Status Memory::upload(const void* source) const { return copy(data(), source); }
absl::Status Memory::download(void* destination) const { return copy(destination, data()); }

}  // namespace grpojit::jit
