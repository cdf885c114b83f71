#include "lib/ops/operations.h"

#include "lib/cuda/profiler_range.h"
#include "lib/ops/call_checker.h"

namespace grpojit::ops {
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

absl::StatusOr<const Descriptor*> parse_operation(std::string_view what, std::string_view text) {
  std::vector<std::string_view> names;
  for (const Descriptor* operation : kOperations) names.emplace_back(operation->kind.name);
  GRPOJIT_ASSIGN_OR_RETURN(const size_t index, find_name(what, text, names));
  return kOperations[index];
}

Arguments flatten(ArgsRef args) {
  Arguments flat;
  descriptor_of(args.operation()).signature.flatten(args.address(), flat);
  return flat;
}

absl::Status describe_call(const Arguments& args, Purpose purpose, head::Call& call) {
  const Descriptor& operation = descriptor_of(args.operation);
  call.problem.op = &operation.kind;
  CallChecker checker(args, operation.required, purpose, call);
  operation.check(checker);
  return checker.status();
}

absl::Status execute(const head::Call& call, const head::Schedule& schedule,
                     const kernels::KernelSet& kernels, jit::Device& device, const Launch& launch) {
  const Problem& problem = call.problem;
  const cuda::ProfilerRange range(problem.op->name);
  const Buffer saved = problem.saved ? call.saved->buffer : Buffer{};
  head::Buffers buffers = head::lay_out(problem, device.info().target, call.shape, schedule,
                                        launch.workspace.data, saved.data);
  GRPOJIT_RETURN_IF_ERROR(check_buffer("the workspace", launch.workspace, buffers.workspace_bytes));
  // How many scores a lean backward finds is for its forward to say.
  const bool reads_kept = problem.saved && problem.is_backward();
  const size_t unsure = reads_kept ? buffers.kept_room.position_stride * call.shape.tokens : 0;
  GRPOJIT_RETURN_IF_ERROR(check_buffer("the saved state", saved, buffers.saved_bytes - unsure));
  head::Steps steps(call, schedule, buffers, kernels, device, launch.stream);
  descriptor_of(problem.op->id).run(steps);
  return steps.status();
}

}  // namespace grpojit::ops
