// From a request to its plan: first the choices, and then the list of steps that follows from them.
#pragma once

#include "lib/head/plan/schedule.h"
#include "lib/op/call.h"

namespace grpojit::head {

absl::StatusOr<Choices> make_choices(const Request& request, const jit::DeviceInfo& device,
                                     const op::Constraints& constraints);

// The plan lacks what only loading and tuning its kernels needs.
absl::StatusOr<op::Plan> list_steps(const Choices& choices, const jit::DeviceInfo& device);

// Both.
absl::StatusOr<op::Plan> plan_request(const Request& request, const jit::DeviceInfo& device,
                                      const op::Constraints& constraints);

// The steps of a request that takes the choices of a plan for a larger one.
absl::StatusOr<op::Plan> fit_request(const Request& request, const op::Plan& larger,
                                     const jit::DeviceInfo& device);

}  // namespace grpojit::head
