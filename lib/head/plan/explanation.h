#pragma once

#include "lib/op/plan.h"

namespace grpojit::head {

// The route and its sizes, and why they were chosen.
std::string explain(const op::Plan& plan, const jit::DeviceInfo& device);

}  // namespace grpojit::head
