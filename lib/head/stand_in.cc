// A call like the caller's, on made-up data, for the tuner to run.

#include <cmath>

#include "lib/head/plan/planner.h"
#include "lib/head/run/saved_state.h"
#include "lib/op/scratch.h"

namespace grpojit::head {
namespace {

// Any support of more than the target gives every row a gradient.
constexpr int kStandInSupport = 2;

// Tokens in one sequence and one chunk, on a single rank.
Shape stand_in_shape(const Problem& problem, int tokens) {
  return {.tokens = tokens,
          .sequences = 1,
          .longest = tokens,
          .ranks = problem.sharded ? 1 : 0,
          .support_ids = problem.support ? tokens * kStandInSupport : 0};
}

class HeadStandIn final : public op::StandIn {
 public:
  HeadStandIn(const Call& like, Choices choices, const jit::DeviceInfo& device)
      : choices_(std::move(choices)), device_(device) {
    const Problem& problem = call_.problem = choices_.problem;
    call_.shape = choices_.request.shape;
    call_.facts.lends_weight_gradient = problem.grad_weight;
    call_.shard = {
        .whole_vocab = problem.vocab, .columns = problem.vocab, .all_reduce = &no_other_rank_};
    call_.transform = like.transform;
    call_.entropy_quantile = like.entropy_quantile;
    call_.loss.settings = like.loss.settings;
    call_.loss.normalisers = {.world_size = 1, .max_completion_length = 1};
    for (abi::Operand& operand : call_.loss.operands) operand.otherwise = 1;
    call_.saved = problem.saved ? &saved_ : nullptr;
    needs_forward_ = problem.saved && problem.is_backward();
  }

  int tokens() const override { return call_.shape.tokens; }

  void place(op::Scratch& scratch) override {
    const Layout sizes = lay_out(call_.problem, device_.target, call_.shape, choices_.schedule);
    const bool reads_saved = call_.problem.is_backward();
    place_inputs(scratch);
    if (reads_saved) saved_.buffer = scratch.take(sizes.saved_bytes);
    workspace_ = scratch.workspace(sizes.workspace_bytes);
    if (!reads_saved) saved_.buffer = scratch.take(sizes.saved_bytes);
    place_outputs(scratch);
  }

  absl::Status run(const op::KernelSet& kernels, jit::Device& device, jit::Stream stream) override {
    const auto execute = [&](Call& call) -> absl::Status {
      read_saved_state(call);
      Choices choices = choices_;
      choices.request = call;
      choices.problem = call.problem;
      GRPOJIT_ASSIGN_OR_RETURN(const op::Plan plan, list_steps(choices, device_));
      return op::execute(call, plan, kernels, device, {stream, workspace_});
    };
    // The first backward uses up the forward's scores, and each later one computes them again.
    if (std::exchange(needs_forward_, false)) {
      Call forward = call_;
      forward[tensor::kGradLogprobs] = {};
      forward.facts = {};
      forward.problem = call_.problem.without_gradients();
      forward.problem.kind = &kLinearLogprobsKind;
      forward.problem.sums_grad_hidden = false;
      GRPOJIT_RETURN_IF_ERROR(execute(forward));
    }
    return execute(call_);
  }

 private:
  int input_columns() const {
    return call_.problem.is_linear() ? call_.problem.hidden : call_.problem.vocab;
  }

  void place_inputs(op::Scratch& scratch) {
    const Problem& problem = choices_.problem;
    const auto random_ids = [&](int each) {
      return scratch.random(tokens(), each, DType::kInt32, 0,
                            static_cast<float>(problem.vocab) * 0.99F);
    };
    call_[tensor::kTokenIds] = random_ids(1);
    if (problem.support)
      call_.support = {.ids = {.rows = random_ids(kStandInSupport), .stride = sizeof(int)},
                       .width = kStandInSupport};
    call_[call_.input_id()] = scratch.random(tokens(), input_columns(), problem.dtype, -4, 4);
    if (problem.is_backward())
      call_[tensor::kGradLogprobs] = scratch.random(tokens(), 1, DType::kFloat32, 0.5F, 1);
    if (!problem.is_linear()) return;
    const float bound = std::sqrt(3 / static_cast<float>(problem.hidden));
    call_[tensor::kWeight] =
        scratch.random(problem.vocab, problem.hidden, problem.dtype, -bound, bound);
    if (problem.bias) call_[tensor::kBias] = scratch.random(1, problem.vocab, problem.dtype, -1, 1);
  }

  void place_outputs(op::Scratch& scratch) {
    const Problem& problem = choices_.problem;
    call_[tensor::kLogprobs] = scratch.matrix(tokens(), 1, DType::kFloat32);
    call_[tensor::kEntropy] = scratch.matrix(tokens(), 1, DType::kFloat32);
    call_[tensor::kLoss] = scratch.matrix(1, 1, DType::kFloat32);
    if (problem.grad_input)
      call_[call_.grad_input_id()] = scratch.matrix(tokens(), input_columns(), problem.dtype);
    if (problem.grad_weight) {
      call_[tensor::kGradWeight] =
          scratch.matrix(problem.vocab, problem.hidden,
                         problem.grad_weight_fp32 ? DType::kFloat32 : problem.dtype);
    }
    if (problem.grad_bias)
      call_[tensor::kGradBias] = scratch.matrix(1, problem.vocab, DType::kFloat32);
  }

  const AllReduce no_other_rank_ = [](float* /*data*/, size_t /*count*/, void* /*stream*/) {
    return Status();
  };
  Call call_;
  Choices choices_;
  const jit::DeviceInfo& device_;
  SavedState saved_;
  Buffer workspace_;
  bool needs_forward_ = false;
};

void make_full_size(Choices& choices, int tokens_at_once) {
  // More than these only repeat the same waves of blocks.
  constexpr int kMostTokens = 16384;
  constexpr int64_t kMostLogitBytes = int64_t{1} << 30;
  const Problem& problem = choices.problem;
  int tokens = std::min(tokens_at_once, kMostTokens);
  if (!problem.is_linear())
    tokens =
        std::clamp<int64_t>(kMostLogitBytes / (problem.vocab * size_of(problem.dtype)), 1, tokens);
  choices.request.shape = stand_in_shape(problem, tokens);
  choices.schedule.chunk_rows = std::min(choices.schedule.chunk_rows, tokens);
  choices.schedule.slab_rows = std::min(choices.schedule.slab_rows, tokens);
}

// It runs the same kernels, since H is never compiled in, and V only into the row kernels.
absl::Status make_miniature(Choices& choices, const jit::DeviceInfo& device) {
  // Several tiles, of which the last is not whole.
  constexpr int kSide = 520;
  constexpr int kRowKernelHidden = 8;
  constexpr int kRowKernelLogits = 1 << 20;
  Problem& problem = choices.problem;
  const Route route = choices.schedule.route;
  int tokens = kSide;
  if (uses_wgmma(dense_route(problem, device.target, route))) {
    problem.hidden = std::min(problem.hidden, kSide);
    problem.vocab = std::min(problem.vocab, 4 * kSide);
  } else {
    problem.hidden = std::min(problem.hidden, kRowKernelHidden);
    tokens = std::clamp(kRowKernelLogits / problem.vocab, 1, kSide);
  }
  choices.request.shape = stand_in_shape(problem, tokens);
  GRPOJIT_ASSIGN_OR_RETURN(choices.schedule,
                           choose_schedule(problem, device, choices.request.shape, {}, route));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<op::StandIn>> Call::stand_in(const op::Plan& plan, op::Scale scale,
                                                            const jit::DeviceInfo& device) const {
  if (problem.is_sampler()) return op::Call::stand_in(plan, scale, device);
  auto choices = std::any_cast<Choices>(plan.choices);
  if (scale == op::Scale::kFull) {
    make_full_size(choices, plan.tokens_at_once);
  } else {
    GRPOJIT_RETURN_IF_ERROR(make_miniature(choices, device));
  }
  return std::make_unique<HeadStandIn>(*this, std::move(choices), device);
}

}  // namespace grpojit::head
