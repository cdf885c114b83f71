// What calls cost the host.
#pragma once

#include <string>
#include <vector>

#include "lib/runtime/engine.h"

namespace grpojit::tools {

struct Latency {
  std::string name;
  double seconds = 0;
  double target = 0;  // 0 for none.
};

// With nothing cached. Run it first, so that it also pays for opening the compiler.
absl::StatusOr<Latency> cold_start(jit::Device& device);

// Of the one-call forms, without their launches.
absl::StatusOr<std::vector<Latency>> warm_calls(RuntimeOptions options, jit::Device& device);

// From a new runtime, whose cache has the kernels, to a loaded plan.
absl::StatusOr<Latency> cached_start(RuntimeOptions options, jit::Device& device);

// What calls of the `dense` shape hold their caller up for, from an empty cache, while they are
// tuned in the background: the first, and the slowest of all later ones, among them new lengths.
absl::StatusOr<std::vector<Latency>> background_stalls(jit::Device& device);

}  // namespace grpojit::tools
