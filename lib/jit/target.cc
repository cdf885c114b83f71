#include "lib/jit/target.h"

#include <absl/strings/numbers.h>
#include <absl/strings/strip.h>

#include <algorithm>
#include <vector>

#include "lib/base/fork_guard.h"
#include "lib/base/names.h"

namespace grpojit {
namespace {

Target gpu(int capability, int shared_kib, bool clusters = false) {
  const std::string name = concat("sm_", capability);
  // The driver keeps 1 KiB of each block's share for itself.
  return {name, name, true, (shared_kib - 1) << 10, shared_kib << 10, clusters};
}

Target data_centre(int capability, int shared_kib, bool clusters) {
  Target target = gpu(capability, shared_kib, clusters);
  target.has_fast_bf16 = true;
  return target;
}

Target hopper() {
  Target target = data_centre(90, 228, true);
  target.has_wgmma = target.has_fused_gradients = true;
  target.compiler_arch = target.tensor_core_arch = "sm_90a";
  return target;
}

// The other kernels keep the plain architecture, which older drivers also load.
Target blackwell(int capability) {
  Target target = data_centre(capability, 228, true);
  target.has_tcgen05 = target.fused_needs_proof = true;
  target.tensor_core_arch = "sm_100f";
  return target;
}

// From the least capable to the most.
std::span<const Target> cpu_targets() {
  return made_once([] {
    return std::vector<Target>{
        {"x86-64-v2", "x86-64-v2"}, {"x86-64-v3", "x86-64-v3"}, {"x86-64-v4", "x86-64-v4"}};
  });
}

}  // namespace

std::span<const Target> gpu_targets() {
  return made_once([] {
    return std::vector<Target>{data_centre(80, 164, false),
                               gpu(86, 100),
                               gpu(89, 100),
                               hopper(),
                               blackwell(100),
                               blackwell(103),
                               gpu(120, 100, true)};
  });
}

const Target& host_target() {
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return cpu_targets()[2];
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2")) {
    return cpu_targets()[1];
  }
  return cpu_targets().front();
}

absl::StatusOr<Target> target_for_capability(int major, int minor) {
  if (major < 8) {
    return absl::UnavailableError(concat("compute capability ", major, ".", minor,
                                         " is too old; grpojit needs 8.0 or later"));
  }
  const Target plain = gpu(major * 10 + minor, 100);
  const auto known = std::ranges::find(gpu_targets(), plain.name, &Target::name);
  return known == gpu_targets().end() ? plain : *known;
}

absl::StatusOr<Target> parse_target(std::string_view text) {
  std::string name = normalise_name(text);
  if (name == "host" || name == "cpu") return host_target();
  for (const Target& target : cpu_targets()) {
    if (name == normalise_name(target.name)) return target;
  }
  std::erase_if(name, [](char c) { return c == '_' || c == '.'; });
  absl::string_view digits = name;
  if (!absl::ConsumePrefix(&digits, "sm")) absl::ConsumePrefix(&digits, "compute");
  if (!absl::ConsumeSuffix(&digits, "a")) absl::ConsumeSuffix(&digits, "f");
  int capability = 0;
  if (!absl::SimpleAtoi(digits, &capability) || capability < 80 || capability > 999) {
    return invalid("unknown arch '", text,
                   "'; wanted host, or a GPU's from sm_80 on, such as sm_90");
  }
  return target_for_capability(capability / 10, capability % 10);
}

}  // namespace grpojit
