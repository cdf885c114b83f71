// A call, as the tuner has it.
#pragma once

#include "lib/op/call.h"

namespace grpojit::tune {

struct Request {
  const op::Call& call;
  const op::Plan& plan;
  op::Constraints constraints;
  Autotune autotune;
  jit::Device& device;
  Launch launch;  // The call has not begun, so a stand-in may borrow its workspace.
  bool ignores_limit = false;

  bool can_be_timed() const { return plan.tokens > 0 && !device.is_capturing(launch.stream); }

  // What `workspace_limit` leaves beside the call's own buffers.
  size_t spare_bytes() const {
    if (ignores_limit) return SIZE_MAX;
    const auto given = [](size_t bytes, size_t otherwise) {
      return bytes != SIZE_MAX ? bytes : otherwise;
    };
    const size_t limit = given(constraints.limit, device.info().default_workspace_limit);
    const Buffer* saved = call.saved_state();
    const size_t held = given(constraints.workspace, 0) + (saved != nullptr ? saved->bytes : 0);
    return limit - std::min(limit, held);
  }
};

}  // namespace grpojit::tune
