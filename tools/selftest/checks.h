// Small cases that run every kernel, in every config, and whose answers the reference gives.
#pragma once

#include <functional>

#include "grpojit/runtime.h"
#include "lib/jit/device.h"

namespace grpojit::tools {

struct NamedCheck {
  std::string name;
  std::function<absl::Status(const RuntimeOptions&, jit::Device&)> run;
};

// Of all that the target runs with no proof.
std::vector<NamedCheck> open_checks(const Target& target);
// Of a fused route that needs one. Each also compares it with the portable route.
std::vector<NamedCheck> fused_route_checks();

}  // namespace grpojit::tools
