// Hopper's route, on wgmma and TMA.
#pragma once

#include "lib/attention/call.h"

namespace grpojit::attention {

// Why the route cannot take this call, or nothing if it can.
std::string why_not_hopper(const Call& call, const Target& target);

// The backward takes a slower form that needs less memory if the faster would pass `limit`.
void list_hopper_steps(const Call& call, const jit::DeviceInfo& device, size_t limit,
                       op::Plan& plan);

}  // namespace grpojit::attention
