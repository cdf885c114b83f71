#include "lib/devices/devices.h"

#include "lib/base/errors.h"
#include "lib/cuda/cuda_device.h"
#include "lib/cuda/nvrtc_compiler.h"
#include "lib/host/host_compiler.h"
#include "lib/host/host_device.h"

namespace grpojit {

absl::StatusOr<jit::Device*> open_device(Device device) {
  if (device.kind == DeviceKind::kCuda) return cuda::open_device(device.index);
  if (device.kind == DeviceKind::kCpu) return &host::host_device();
  return invalid("the device's kind is none of its values");
}

const jit::Compiler& compiler_for(const Target& target) {
  return target.is_gpu ? cuda::nvrtc_compiler() : host::host_compiler();
}

}  // namespace grpojit
