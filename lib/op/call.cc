#include "lib/op/call.h"

#include "lib/cuda/profiler_range.h"

namespace grpojit::op {
namespace {

absl::Status check_buffer(const char* name, const Buffer& buffer, size_t needed) {
  if (needed == 0) return absl::OkStatus();
  const size_t bytes = buffer.data == nullptr ? 0 : buffer.bytes;
  if (bytes < needed) {
    return absl::ResourceExhaustedError(
        concat(name, " has ", bytes, " bytes, and the call needs ", needed));
  }
  if (reinterpret_cast<uintptr_t>(buffer.data) % kBufferAlignment != 0) {
    return invalid(name, " is not aligned to ", kBufferAlignment, " bytes");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Call::walk(const Run& run) const {
  Queue queue(run);
  queue.walk(run.plan.steps);
  return queue.status();
}

absl::Status execute(const Call& call, const Plan& plan, const KernelSet& kernels,
                     jit::Device& device, const Launch& launch) {
  const cuda::ProfilerRange range(plan.operation);
  const Buffer* state = call.saved_state();
  const Buffer saved = state != nullptr ? *state : Buffer{};
  GRPOJIT_RETURN_IF_ERROR(check_buffer("the workspace", launch.workspace, plan.bytes[kWorkspace]));
  GRPOJIT_RETURN_IF_ERROR(check_buffer("the saved state", saved, plan.bytes[kSavedState]));
  return call.walk({call,
                    plan,
                    kernels,
                    device,
                    launch.stream,
                    {static_cast<char*>(launch.workspace.data), static_cast<char*>(saved.data)}});
}

}  // namespace grpojit::op
