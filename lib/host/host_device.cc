#include "lib/host/host_device.h"

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <optional>

#include "grpojit/tensor.h"
#include "lib/base/errors.h"
#include "lib/base/fork_guard.h"
#include "lib/host/host_compiler.h"
#include "lib/host/host_product.h"
#include "lib/jit/parallel.h"

namespace grpojit::host {
namespace {

class ClockStopwatch final : public jit::Stopwatch {
 public:
  absl::Status mark() override {
    const auto now = std::chrono::steady_clock::now();
    if (last_) laps_.push_back(std::chrono::duration<double>(now - *last_).count());
    last_ = now;
    return absl::OkStatus();
  }

  bool finished() override { return true; }
  absl::StatusOr<std::vector<double>> laps() override { return laps_; }

 private:
  std::optional<std::chrono::steady_clock::time_point> last_;
  std::vector<double> laps_;
};

class HostDevice final : public jit::Device {
 public:
  const jit::DeviceInfo& info() const override { return info_; }
  const jit::Compiler& compiler() const override { return host_compiler(); }

  absl::Status enter(jit::Stream /*stream*/, absl::FunctionRef<absl::Status()> body) override {
    return body();
  }

  absl::StatusOr<std::vector<jit::KernelHandle>> load(const std::string& binary,
                                                      std::span<const char* const> names,
                                                      int /*shared_bytes*/) override {
    const ForkGuard guard;
    if (!guard.admitted()) return absl::UnavailableError("the process is exiting");
    GRPOJIT_ASSIGN_OR_RETURN(const Plugin* orc, plugin());
    std::vector<jit::KernelHandle> kernels;
    std::string log;
    if (orc->load(binary, names, kernels, log)) return kernels;
    return absl::InternalError(concat("loading a CPU kernel failed: ", log));
  }

  absl::Status launch(jit::KernelHandle kernel, const jit::LaunchShape& shape, const void* args,
                      jit::Stream /*stream*/) override {
    auto* function = reinterpret_cast<void (*)(const void*, abi::i64)>(kernel);
    jit::run_loop(shape.blocks, [&](abi::i64 block) { function(args, block); });
    return absl::OkStatus();
  }

  jit::Partition partition(jit::Stream /*stream*/) override { return {}; }
  int clusters_at_once(jit::KernelHandle /*kernel*/, const jit::LaunchShape& /*shape*/,
                       jit::Stream /*stream*/) override {
    return 1;
  }

  absl::Status prepare_products() override { return plugin().status(); }

  absl::Status multiply(const jit::Product& product, jit::Stream /*stream*/) override {
    const ForkGuard guard;
    if (!guard.admitted()) return absl::UnavailableError("the process is exiting");
    GRPOJIT_ASSIGN_OR_RETURN(const Plugin* blas, plugin());
    return multiply_on_host(*blas, product);
  }

  absl::Status encode_tensor_map(const jit::Matrix& /*matrix*/, int /*box_rows*/,
                                 abi::TensorMap& /*map*/) override {
    return absl::InternalError("the CPU has no tensor maps");
  }

  absl::StatusOr<void*> allocate(size_t bytes, jit::Stream /*stream*/) override {
    void* memory = nullptr;
    if (posix_memalign(&memory, kBufferAlignment, bytes) == 0) return memory;
    return absl::ResourceExhaustedError(concat("cannot allocate ", bytes, " bytes"));
  }

  absl::Status release(void* memory, jit::Stream /*stream*/) override {
    std::free(memory);
    return absl::OkStatus();
  }

  absl::Status copy(void* destination, const void* source, size_t bytes,
                    jit::Stream /*stream*/) override {
    std::memcpy(destination, source, bytes);
    return absl::OkStatus();
  }

  absl::Status fill(void* destination, uint8_t byte, size_t bytes,
                    jit::Stream /*stream*/) override {
    std::memset(destination, byte, bytes);
    return absl::OkStatus();
  }

  absl::Status synchronize(jit::Stream /*stream*/) override { return absl::OkStatus(); }
  bool is_capturing(jit::Stream /*stream*/) override { return false; }

  std::unique_ptr<jit::Stopwatch> stopwatch(jit::Stream /*stream*/) override {
    return std::make_unique<ClockStopwatch>();
  }

  absl::Status aside(absl::FunctionRef<absl::Status(jit::Stream)> body) override {
    return body(nullptr);
  }

 private:
  jit::DeviceInfo info_{"CPU", host_target(), jit::available_processors(), size_t{1} << 30, 0};
};

}  // namespace

jit::Device& host_device() {
  return made_once([] { return HostDevice(); });
}

}  // namespace grpojit::host
