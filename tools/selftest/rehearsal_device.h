#pragma once

#include <thread>

#include "lib/jit/forwarding_device.h"
#include "templates/head/abi/product.h"

namespace grpojit::tools {

enum class Rehearsal : int32_t { kRight, kWrong, kStuck };

// A Hopper GPU that plays one whose fused route needs a proof, under another model's name. All of
// that route but its main loop is then what Blackwell runs.
class RehearsalDevice final : public jit::ForwardingDevice {
 public:
  RehearsalDevice(jit::Device& inner, Rehearsal rehearsal)
      : ForwardingDevice(inner), info_(inner.info()), rehearsal_(rehearsal) {
    info_.model += " in rehearsal";
    info_.target.has_fused_gradients = false;
    info_.target.fused_needs_proof = true;
  }

  const jit::DeviceInfo& info() const override { return info_; }

  absl::Status launch(jit::KernelHandle kernel, const jit::LaunchShape& shape, const void* args,
                      jit::Stream stream) override {
    const bool is_product = shape.threads == abi::product_threads(128);
    if (!is_product || rehearsal_ == Rehearsal::kRight)
      return inner_.launch(kernel, shape, args, stream);
    if (rehearsal_ == Rehearsal::kStuck) std::this_thread::sleep_for(std::chrono::hours(1));
    // The sum loses its last step.
    abi::ProductArgs wrong = *static_cast<const abi::ProductArgs*>(args);
    wrong.hidden -= abi::kBoxSide;
    return inner_.launch(kernel, shape, &wrong, stream);
  }

 private:
  jit::DeviceInfo info_;
  Rehearsal rehearsal_;
};

}  // namespace grpojit::tools
