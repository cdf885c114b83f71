// Small cases that run every kernel, in every config, and whose answers the reference gives.
#pragma once

#include <functional>

#include "tools/case/staged_case.h"

namespace grpojit::tools {

// What each check is given, for itself alone. Every tensor of its stage has guard bands.
struct Rig {
  const RuntimeOptions& runtime;
  jit::Device& device;
  Engine engine{runtime, {.trust_fused = true}};
  Stage stage = new_stage();

  Stage new_stage() const {
    return Stage(device, [](const std::string& /*name*/) { return Layout{.guard = 64}; });
  }
  absl::Status run(ArgsRef args, Route route = Route::kAuto) {
    return plan_and_run(engine, args, {.route = route}, stage).status();
  }
};

struct NamedCheck {
  std::string name;
  std::function<absl::Status(Rig&)> run;
};

// Draws with and without a filter, and holds the log-probs to float64's and to the trainer's bits.
absl::Status check_sampler(Route route, Rig& rig);

absl::Status check_tree_attention(Route route, Rig& rig);
absl::Status check_divergence(DivergenceKind kind, Rig& rig);
absl::Status check_packed_weight_sums(Rig& rig);

// Of all that the target runs with no proof.
std::vector<NamedCheck> open_checks(const Target& target);
// Of a fused route that needs one. Each also compares it with the portable route.
std::vector<NamedCheck> fused_route_checks();

}  // namespace grpojit::tools
