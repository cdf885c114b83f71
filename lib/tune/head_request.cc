#include "lib/tune/head_request.h"

#include <algorithm>
#include <cmath>

#include "lib/base/elements.h"
#include "lib/ops/operations.h"
#include "lib/tune/scratch.h"

namespace grpojit::tune {
namespace {

// Any support of more than the target gives every row a gradient.
constexpr int kStandInSupport = 2;

// Tokens in one sequence and one chunk, on a single rank.
head::Shape stand_in_shape(const Problem& problem, int tokens) {
  return {.tokens = tokens,
          .sequences = 1,
          .longest = tokens,
          .ranks = problem.sharded ? 1 : 0,
          .support_ids = problem.support ? tokens * kStandInSupport : 0};
}

class HeadStandIn final : public StandIn {
 public:
  HeadStandIn(const head::Call& like, const Problem& problem, int tokens,
              const head::Schedule& schedule, const Target& target)
      : schedule_(schedule), target_(target) {
    schedule_.chunk_rows = std::min(schedule.chunk_rows, tokens);
    schedule_.slab_rows = std::min(schedule.slab_rows, tokens);
    call_.problem = problem;
    call_.shape = stand_in_shape(problem, tokens);
    call_.shard = {
        .whole_vocab = problem.vocab, .columns = problem.vocab, .all_reduce = &no_other_rank_};
    call_.transform = like.transform;
    call_.allow_tf32 = like.allow_tf32;
    call_.entropy_quantile = like.entropy_quantile;
    call_.loss.settings = like.loss.settings;
    call_.loss.normalisers = {.world_size = 1, .max_completion_length = 1};
    for (abi::Operand& operand : call_.loss.operands) operand.otherwise = 1;
    call_.saved = problem.saved ? &saved_ : nullptr;
    needs_forward_ = problem.saved && problem.is_backward();
  }

  int tokens() const override { return call_.shape.tokens; }

  void place(Scratch& scratch) override {
    const head::Buffers sizes = head::lay_out(call_.problem, target_, call_.shape, schedule_);
    const bool reads_saved = call_.problem.is_backward();
    place_inputs(scratch);
    if (reads_saved) saved_.buffer = scratch.take(sizes.saved_bytes);
    workspace_ = scratch.workspace(sizes.workspace_bytes);
    if (!reads_saved) saved_.buffer = scratch.take(sizes.saved_bytes);
    place_outputs(scratch);
  }

  absl::Status run(const kernels::KernelSet& kernels, jit::Device& device,
                   jit::Stream stream) override {
    // The first backward uses up the forward's scores, and each later one computes them again.
    if (std::exchange(needs_forward_, false)) {
      head::Call forward = call_;
      forward[tensor::kGradLogprobs] = {};
      forward.problem = call_.problem.without_gradients();
      forward.problem.op = &ops::kLinearLogprobs.kind;
      forward.problem.sums_grad_hidden = false;
      GRPOJIT_RETURN_IF_ERROR(
          ops::execute(forward, schedule_, kernels, device, {stream, workspace_}));
    }
    return ops::execute(call_, schedule_, kernels, device, {stream, workspace_});
  }

 private:
  int input_columns() const {
    return call_.problem.is_linear() ? call_.problem.hidden : call_.problem.vocab;
  }

  void place_inputs(Scratch& scratch) {
    const Problem& problem = call_.problem;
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

  void place_outputs(Scratch& scratch) {
    const Problem& problem = call_.problem;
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
  head::Call call_;
  head::Schedule schedule_;
  const Target& target_;
  SavedState saved_;
  Buffer workspace_;
  bool needs_forward_ = false;
};

int rows_at_once(const head::Call& call, const head::Schedule& schedule) {
  return kernels::is_lean(schedule.route) ? call.shape.tokens : schedule.chunk_rows;
}

absl::StatusOr<std::unique_ptr<StandIn>> full_stand_in(const head::Call& call,
                                                       const head::Schedule& schedule,
                                                       const jit::DeviceInfo& device) {
  // More than these only repeat the same waves of blocks.
  constexpr int kMostTokens = 16384;
  constexpr int64_t kMostLogitBytes = int64_t{1} << 30;
  const Problem& problem = call.problem;
  int tokens = std::min(rows_at_once(call, schedule), kMostTokens);
  if (!problem.is_linear())
    tokens =
        std::clamp<int64_t>(kMostLogitBytes / (problem.vocab * size_of(problem.dtype)), 1, tokens);
  return std::make_unique<HeadStandIn>(call, problem, tokens, schedule, device.target);
}

// It runs the same kernels, since H is never compiled in, and V only into the row kernels.
absl::StatusOr<std::unique_ptr<StandIn>> miniature_stand_in(const head::Call& call, Route route,
                                                            const jit::DeviceInfo& device) {
  // Several tiles, of which the last is not whole.
  constexpr int kSide = 520;
  constexpr int kRowKernelHidden = 8;
  constexpr int kRowKernelLogits = 1 << 20;
  Problem problem = call.problem;
  int tokens = kSide;
  if (kernels::uses_wgmma(kernels::dense_route(problem, device.target, route))) {
    problem.hidden = std::min(problem.hidden, kSide);
    problem.vocab = std::min(problem.vocab, 4 * kSide);
  } else {
    problem.hidden = std::min(problem.hidden, kRowKernelHidden);
    tokens = std::clamp(kRowKernelLogits / problem.vocab, 1, kSide);
  }
  GRPOJIT_ASSIGN_OR_RETURN(
      const head::Schedule schedule,
      ops::choose_schedule(problem, device, stand_in_shape(problem, tokens), {}, route));
  return std::make_unique<HeadStandIn>(call, problem, tokens, schedule, device.target);
}

size_t spare_bytes(const head::Call& call, const head::Budget& budget,
                   const jit::DeviceInfo& device) {
  const size_t limit = budget.limit != SIZE_MAX ? budget.limit : device.default_workspace_limit;
  const size_t held = (budget.workspace != SIZE_MAX ? budget.workspace : 0) +
                      (call.saved != nullptr ? call.saved->buffer.bytes : 0);
  return limit - std::min(limit, held);
}

}  // namespace

Request request_for(const head::Call& call, const head::Schedule& schedule,
                    const head::Budget& budget, Autotune autotune, jit::Device& device,
                    const Launch& launch) {
  const jit::DeviceInfo& info = device.info();
  return {.problem = call.problem,
          .route = schedule.route,
          .tokens = call.shape.tokens,
          .tokens_at_once = rows_at_once(call, schedule),
          .autotune = autotune,
          .device = device,
          .launch = launch,
          .spare_bytes = spare_bytes(call, budget, info),
          .stand_in = [&](Scale scale) {
            return scale == Scale::kFull ? full_stand_in(call, schedule, info)
                                         : miniature_stand_in(call, schedule.route, info);
          }};
}

}  // namespace grpojit::tune
