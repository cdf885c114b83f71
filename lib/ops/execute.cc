#include "lib/ops/execute.h"

#include <optional>

#include "lib/head/mixed_products.h"
#include "lib/head/saved_state.h"
#include "lib/head/shard_gradients.h"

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

void run_alone(Steps& steps) {
  if (steps.problem.op == Op::kGroupAdvantages)
    return steps.launch(kernels::kGroupAdvantages, 1, steps.call.advantages);
  // As many blocks as run at once, so that a factor of 1 ends them all in one wave. Blocks
  // interleave, which would make CPU threads share cache lines.
  constexpr int kBlocksEach = 4;
  constexpr abi::i64 kLeastPerBlock = 2048;
  abi::ScaleArgs args = steps.call.scale;
  const jit::DeviceInfo& device = steps.device.info();
  const int most = device.target.is_gpu ? kBlocksEach * device.multiprocessors : 1;
  args.blocks =
      static_cast<int>(std::min<abi::i64>(abi::ceil_div(args.count, kLeastPerBlock), most));
  steps.launch(kernels::kScaleGradient, args.blocks, args);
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
  if (!kernels::uses_library(steps.device.info().target, steps.schedule.route)) {
    WgmmaProducts products(steps);
    run_products(steps, products, saved);
  } else if (steps.schedule.route == Route::kFused) {
    MixedProducts products(steps);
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
  std::optional<Call> redirected;
  if (problem.sums_grad_hidden) redirected = with_hidden_term(call, buffers);
  Steps steps(redirected ? *redirected : call, schedule, buffers, kernels, device, launch.stream);
  if (!problem.has_tokens()) {
    run_alone(steps);
    return steps.status();
  }

  Saved saved = Saved::kNothing;
  if (problem.saved && problem.is_backward()) {
    GRPOJIT_ASSIGN_OR_RETURN(saved, read_saved(call, schedule.route));
  }
  if (saved == Saved::kNothing) steps.prepare_batch();
  if (problem.is_backward()) steps.load_upstream();
  steps.has_shares = saved != Saved::kNothing;
  if (call.shard.columns == 0) {
    steps.apply_objective(steps.live_rows());
  } else if (problem.is_linear()) {
    run_linear(steps, saved);
  } else {
    run_rows(steps);
  }
  if (problem.sharded) finish_shard_gradients(steps, call.grad_input);
  steps.publish_loss();

  if (problem.saved) {
    const bool keeps_scores = !problem.is_backward() && !kernels::is_lean(schedule.route);
    const Saved held = keeps_scores ? Saved::kScores : Saved::kStatistics;
    write_saved(call, schedule.route, steps.ok() || problem.is_backward() ? held : Saved::kNothing);
  }
  return steps.status();
}

}  // namespace grpojit::ops
