// The architectures that kernels compile for. Code asks a target for features, never for its
// version, and a target needs no device.
#pragma once

#include <absl/status/statusor.h>

#include <span>
#include <string>
#include <string_view>

namespace grpojit {

struct Target {
  std::string name;           // Such as "sm_90" or "x86-64-v3".
  std::string compiler_arch;  // As its compiler spells it.
  bool is_gpu = false;
  int shared_bytes_per_block = 0;
  int shared_bytes_per_multiprocessor = 0;
  bool has_clusters = false;  // With bulk copies, transaction barriers and early launches.
  bool has_wgmma = false;     // With TMA.
  bool has_tcgen05 = false;   // With TMA and tensor memory.
  // Whether the fused route has gradient products of its own, and so there is a lean route.
  bool has_fused_gradients = false;
  // Whether the fused route stays closed until `grpojit selftest` has passed it on the device
  // model.
  bool fused_needs_proof = false;
  std::string tensor_core_arch;  // What the fused route's products compile for.
  // Whether three bf16 GEMMs are well ahead of one in fp32. On GeForce cards they are not.
  bool has_fast_bf16 = false;

  bool has_fused_route() const { return has_wgmma || has_tcgen05; }
};

std::span<const Target> gpu_targets();

// The best level of the instruction set that this CPU has.
const Target& host_target();

// A capability that the table lacks gets only the features that every GPU has.
absl::StatusOr<Target> target_for_capability(int major, int minor);

// Takes "host", "cpu", a CPU level's name, "sm_90", "sm90a", "9.0" and the like.
absl::StatusOr<Target> parse_target(std::string_view text);

}  // namespace grpojit
