#include "tools/bench/latency.h"

#include <algorithm>
#include <chrono>

#include "lib/jit/forwarding_device.h"
#include "tools/bench/calls.h"
#include "tools/bench/timing.h"

namespace grpojit::tools {
namespace {

double seconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

RuntimeOptions with_no_cache(Autotune autotune) {
  return {.cache_dir = "",
          .read_only_cache_dirs = std::vector<std::string>{},
          .no_compile = false,
          .autotune = autotune};
}

// Does everything for a call but queue its kernels and products.
class IdleDevice final : public jit::ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  absl::Status launch(jit::KernelHandle /*kernel*/, const jit::LaunchShape& /*shape*/,
                      const void* /*args*/, jit::Stream /*stream*/) override {
    return absl::OkStatus();
  }
  // As under capture, no row count is read back: nothing has written one.
  bool is_capturing(jit::Stream /*stream*/) override { return true; }
  absl::Status multiply(const jit::Product& /*product*/, jit::Stream /*stream*/) override {
    return absl::OkStatus();
  }
};

absl::StatusOr<double> host_overhead(Engine& engine, IdleDevice& device, ArgsRef args,
                                     bool own_workspace) {
  constexpr int kBatches = 21;
  constexpr int kCalls = 100;
  GRPOJIT_ASSIGN_OR_RETURN(const Plan plan, engine.plan(args, {}, device));
  GRPOJIT_ASSIGN_OR_RETURN(
      const jit::Memory memory,
      jit::Memory::allocate(device, own_workspace ? plan.workspace_bytes() : 0));
  const Launch launch{nullptr, {memory.data(), memory.bytes()}};
  std::vector<double> samples;
  for (int batch = 0; batch < kBatches; ++batch) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kCalls; ++i) GRPOJIT_RETURN_IF_ERROR(engine.run(args, {}, launch, device));
    samples.push_back(seconds_since(start) / kCalls);
  }
  return median(samples);
}

}  // namespace

absl::StatusOr<Latency> cold_start(jit::Device& device) {
  const Tensor logits(nullptr, DType::kBFloat16, {8, 1024, 128256});
  const GrpoLossArgs args{.logits = logits,
                          .tokens = {Tensor(nullptr, DType::kInt64, {8, 1024})},
                          .rollout = {Tensor(nullptr, DType::kFloat32, {8})},
                          .grad_logits = logits};
  const auto start = std::chrono::steady_clock::now();
  GRPOJIT_RETURN_IF_ERROR(Engine(with_no_cache(Autotune::kOff)).plan(args, {}, device).status());
  return Latency{"cold grpo_loss", seconds_since(start), 1};
}

absl::StatusOr<Latency> cached_start(RuntimeOptions options, jit::Device& device) {
  const Tensor hidden(nullptr, DType::kBFloat16, {8, 1024, 4096});
  const Tensor weight(nullptr, DType::kBFloat16, {128256, 4096});
  const LinearGrpoLossArgs args{.head = {hidden, weight},
                                .tokens = {Tensor(nullptr, DType::kInt64, {8, 1024})},
                                .rollout = {Tensor(nullptr, DType::kFloat32, {8})},
                                .gradients = {hidden, weight}};
  options.autotune = Autotune::kCached;
  // A new engine has nothing in memory. The slowest of those that compile nothing is reported.
  double slowest = 0;
  for (int i = 0; i < 4; ++i) {
    const auto start = std::chrono::steady_clock::now();
    Engine engine(options);
    GRPOJIT_RETURN_IF_ERROR(engine.plan(args, {}, device).status());
    if (engine.counters().compiles == 0 || i > 0) slowest = std::max(slowest, seconds_since(start));
  }
  return Latency{"linear_grpo_loss from the cache", slowest, 0.02};
}

absl::StatusOr<std::vector<Latency>> background_stalls(jit::Device& device) {
  constexpr double kPatienceSeconds = 60;
  Engine engine(with_no_cache(Autotune::kBackground));
  GRPOJIT_ASSIGN_OR_RETURN(const auto workload,
                           Workload::create({"", 8, 1024, 4096, 128256}, engine, device));
  GRPOJIT_ASSIGN_OR_RETURN(const jit::Memory workspace,
                           jit::Memory::allocate(device, size_t{4} << 30));
  std::vector<Latency> stalls{{"first call, tuned in the background", 0, 2.5},
                              {"slowest later call, at any length", 0, 0.05}};
  const auto begin = std::chrono::steady_clock::now();
  // Each length is in a bucket of its own, and is called until its tuning is over.
  for (const int positions : {1024, 256, 32}) {
    const LinearGrpoLossArgs args = part_of(workload->linear_grpo_loss(), 1, positions);
    for (const int64_t before = engine.counters().tunings; engine.counters().tunings == before;) {
      if (seconds_since(begin) > kPatienceSeconds)
        return absl::DeadlineExceededError("a tuning in the background does not end");
      const auto start = std::chrono::steady_clock::now();
      GRPOJIT_RETURN_IF_ERROR(
          engine.run(args, {}, {nullptr, {workspace.data(), workspace.bytes()}}, device));
      double& slowest = stalls[stalls.front().seconds == 0 ? 0 : 1].seconds;
      slowest = std::max(slowest, seconds_since(start));
      GRPOJIT_RETURN_IF_ERROR(device.synchronize(nullptr));
    }
  }
  return stalls;
}

absl::StatusOr<std::vector<Latency>> warm_calls(RuntimeOptions options, jit::Device& device) {
  IdleDevice idle(device);
  options.autotune = Autotune::kOff;
  Engine engine(options);
  GRPOJIT_ASSIGN_OR_RETURN(const auto logits,
                           Workload::create({"", 2, 8, 0, 1024}, engine, device));
  GRPOJIT_ASSIGN_OR_RETURN(const auto linear,
                           Workload::create({"", 2, 8, 64, 1024}, engine, device));
  std::vector<Latency> latencies;
  for (const bool own_workspace : {true, false}) {
    const char* suffix = own_workspace ? "" : ", pooled workspace";
    GRPOJIT_ASSIGN_OR_RETURN(double seconds,
                             host_overhead(engine, idle, logits->grpo_loss(), own_workspace));
    latencies.push_back({concat("warm grpo_loss", suffix), seconds, 5e-6});
    GRPOJIT_ASSIGN_OR_RETURN(
        seconds, host_overhead(engine, idle, linear->linear_grpo_loss(), own_workspace));
    latencies.push_back({concat("warm linear_grpo_loss", suffix), seconds, 5e-6});
  }
  return latencies;
}

}  // namespace grpojit::tools
