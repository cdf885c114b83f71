#include "lib/ops/execute.h"

#include "lib/ops/library_products.h"
#include "lib/ops/saved_state.h"
#include "lib/ops/wgmma_products.h"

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

void run_rows(Steps& steps) {
  const abi::RowArgs args = steps.row_args(steps.call.input, steps.call.grad_input);
  const int tokens = steps.call.shape.tokens;
  if (steps.problem.is_one_pass()) return steps.launch_rows(kernels::kRowOnePass, args, tokens);
  steps.launch_rows(kernels::kRowStatistics, args, tokens);
  steps.apply_objective(steps.live_rows());
  if (steps.problem.has_gradient()) steps.launch_rows(kernels::kRowBackward, args, tokens);
}

void run_linear(Steps& steps, Saved saved) {
  if (kernels::uses_wgmma(steps.schedule.route)) {
    WgmmaProducts products(steps);
    run_products(steps, products, saved);
  } else {
    LibraryProducts products(steps);
    run_products(steps, products, saved);
  }
}

}  // namespace

absl::Status execute(const Call& call, const Schedule& schedule, const kernels::KernelSet& kernels,
                     jit::Device& device, const Launch& launch) {
  const Problem& problem = call.problem;
  const Buffer saved_buffer = problem.saved ? call.saved->buffer : Buffer{};
  const Buffers buffers = lay_out(problem, device.info().target, call.shape, schedule,
                                  launch.workspace.data, saved_buffer.data);
  GRPOJIT_RETURN_IF_ERROR(check_buffer("the workspace", launch.workspace, buffers.workspace_bytes));
  GRPOJIT_RETURN_IF_ERROR(check_buffer("the saved state", saved_buffer, buffers.saved_bytes));
  Steps steps(call, schedule, buffers, kernels, device, launch.stream);
  if (problem.op == Op::kGroupAdvantages) {
    steps.launch(kernels::kGroupAdvantages, 1, call.advantages);
    return steps.status();
  }

  Saved saved = Saved::kNothing;
  if (problem.saved && problem.is_backward()) {
    GRPOJIT_ASSIGN_OR_RETURN(saved, read_saved(call, schedule.route));
  }
  if (saved == Saved::kNothing) steps.prepare_batch();
  if (problem.is_backward()) steps.load_upstream();
  if (problem.is_linear()) {
    run_linear(steps, saved);
  } else {
    run_rows(steps);
  }
  steps.publish_loss();

  if (problem.saved) {
    const bool keeps_scores = !problem.is_backward() && !kernels::is_lean(schedule.route);
    const Saved held = keeps_scores ? Saved::kScores : Saved::kStatistics;
    write_saved(call, schedule.route, steps.ok() || problem.is_backward() ? held : Saved::kNothing);
  }
  return steps.status();
}

}  // namespace grpojit::ops
