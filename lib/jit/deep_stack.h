#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

namespace grpojit::jit {

// Runs `work` on a thread with a stack of 128 MiB, and waits for it. A compiler recurses as deep as
// a user's longest expression, and the caller's own stack may be small.
absl::Status run_on_deep_stack(absl::FunctionRef<void()> work);

}  // namespace grpojit::jit
