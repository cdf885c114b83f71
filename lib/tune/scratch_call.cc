#include "lib/tune/scratch_call.h"

#include <algorithm>
#include <cmath>

#include "lib/base/elements.h"
#include "lib/jit/memory.h"
#include "lib/ops/operations.h"
#include "lib/tune/lap_device.h"

namespace grpojit::tune {
namespace {

// More tokens than these only repeat the same waves of blocks.
constexpr int kMostTrialTokens = 16384;
constexpr int64_t kMostTrialLogitBytes = int64_t{1} << 30;
// Any support of more than the target gives every row a gradient.
constexpr int kTrialSupport = 2;
constexpr size_t kGuardBytes = 4096;
constexpr uint8_t kNanByte = 0xff;

class ScratchCall final : public Trial {
 public:
  ScratchCall(const head::Call& like, const head::Schedule& schedule,
              const kernels::KernelSet& defaults, jit::Device& device, jit::Stream stream,
              TrialUse use)
      : schedule_(schedule), defaults_(defaults), device_(device), stream_(stream), use_(use) {
    const int tokens = trial_tokens(like, schedule);
    schedule_.chunk_rows = std::min(schedule.chunk_rows, tokens);
    schedule_.slab_rows = std::min(schedule.slab_rows, tokens);
    call_.problem = like.problem;
    call_.shape = {
        .tokens = tokens, .sequences = 1, .longest = tokens, .ranks = like.problem.sharded ? 1 : 0};
    call_.shape.support_ids = like.problem.support ? tokens * kTrialSupport : 0;
    call_.shard = {.whole_vocab = like.problem.vocab,
                   .columns = like.problem.vocab,
                   .all_reduce = &no_other_rank_};
    call_.transform = like.transform;
    call_.allow_tf32 = like.allow_tf32;
    call_.entropy_quantile = like.entropy_quantile;
    call_.loss.settings = like.loss.settings;
    call_.loss.normalisers = {.world_size = 1, .max_completion_length = 1};
    for (abi::Operand& operand : call_.loss.operands) operand.otherwise = 1;
    call_.saved = like.problem.saved ? &saved_ : nullptr;
  }

  absl::Status prepare() {
    place_all();
    GRPOJIT_ASSIGN_OR_RETURN(memory_,
                             jit::Memory::allocate(device_, std::exchange(used_, 0), stream_));
    GRPOJIT_RETURN_IF_ERROR(memory_.fill(kNanByte));
    place_all();
    GRPOJIT_RETURN_IF_ERROR(status_);
    if (!call_.problem.saved || !call_.problem.is_backward()) return absl::OkStatus();
    // After a forward and one backward, each later backward computes the scores again.
    head::Call forward = call_;
    forward[tensor::kGradLogprobs] = {};
    forward.problem = call_.problem.without_gradients();
    forward.problem.op = &ops::kLinearLogprobs.kind;
    forward.problem.sums_grad_hidden = false;
    GRPOJIT_RETURN_IF_ERROR(ops::execute(forward, schedule_, defaults_, device_,
                                         {.stream = stream_, .workspace = workspace_}));
    return run(defaults_, device_);
  }

  absl::StatusOr<cache::Key> check(const kernels::KernelSet& kernels) override {
    // The workspace lies just before the outputs, and the guard after it is theirs.
    char* end = outputs_ + output_bytes_;
    char* workspace = static_cast<char*>(workspace_.data);
    GRPOJIT_RETURN_IF_ERROR(device_.fill(workspace, kNanByte, end - workspace, stream_));
    GRPOJIT_RETURN_IF_ERROR(run(kernels, device_));
    std::string hashes(abi::kScratchBlocks * sizeof(abi::u64), '\0');
    GRPOJIT_RETURN_IF_ERROR(launch(
        kernels::kHashScratch, {.words = reinterpret_cast<abi::u64*>(outputs_),
                                .count = static_cast<abi::i64>(output_bytes_ / sizeof(abi::u64)),
                                .hashes = hashes_}));
    GRPOJIT_RETURN_IF_ERROR(device_.copy(hashes.data(), hashes_, hashes.size(), stream_));
    GRPOJIT_RETURN_IF_ERROR(device_.synchronize(stream_));
    return cache::digest(hashes);
  }

  absl::StatusOr<FamilySeconds> time(const kernels::KernelSet& kernels) override {
    // Reading, unlike writing, leaves L2 nothing to write back during the call.
    GRPOJIT_RETURN_IF_ERROR(launch(
        kernels::kHashScratch, {.words = evictor_, .count = evictor_words(), .hashes = hashes_}));
    LapDevice timed(device_, kernels, stream_);
    GRPOJIT_RETURN_IF_ERROR(run(kernels, timed));
    return timed.totals();
  }

 private:
  absl::Status run(const kernels::KernelSet& kernels, jit::Device& device) {
    return ops::execute(call_, schedule_, kernels, device,
                        {.stream = stream_, .workspace = workspace_});
  }

  template <typename Args>
  absl::Status launch(const kernels::Kernel<Args>& kernel, const Args& args) {
    const kernels::LoadedFamily& family = defaults_[kernel.family];
    return device_.launch(family.kernels[kernel.index],
                          {.blocks = abi::kScratchBlocks, .threads = family.threads}, &args,
                          stream_);
  }

  abi::i64 evictor_words() const {
    if (use_ == TrialUse::kChecksOnly) return 0;
    return static_cast<abi::i64>(2 * device_.info().cache_bytes / sizeof(abi::u64));
  }

  // Until the memory exists, this only counts it.
  char* take(size_t bytes) {
    const size_t offset = used_;
    used_ += abi::round_up(bytes, kBufferAlignment) + kGuardBytes;
    return memory_.data() == nullptr ? nullptr : memory_.data() + offset;
  }

  abi::Field matrix(int64_t rows, int64_t columns, DType dtype) {
    return {.data = take(rows * columns * size_of(dtype)),
            .position_stride = columns * size_of(dtype),
            .element = to_element(dtype)};
  }

  abi::Field random(int64_t rows, int64_t columns, DType dtype, float low, float high) {
    const abi::Field field = matrix(rows, columns, dtype);
    if (field.data != nullptr) {
      status_.Update(launch(kernels::kFillScratch, {.data = field.data,
                                                    .count = rows * columns,
                                                    .element = field.element,
                                                    .low = low,
                                                    .high = high,
                                                    .seed = static_cast<abi::u32>(used_)}));
    }
    return field;
  }

  void place_inputs() {
    const Problem& problem = call_.problem;
    const int tokens = call_.shape.tokens;
    const auto random_ids = [&](int each) {
      return random(tokens, each, DType::kInt32, 0, static_cast<float>(problem.vocab) * 0.99F);
    };
    call_[tensor::kTokenIds] = random_ids(1);
    if (problem.support)
      call_.support = {.ids = {.rows = random_ids(kTrialSupport), .stride = sizeof(int)},
                       .width = kTrialSupport};
    call_[call_.input_id()] =
        random(tokens, problem.is_linear() ? problem.hidden : problem.vocab, problem.dtype, -4, 4);
    if (problem.is_backward())
      call_[tensor::kGradLogprobs] = random(tokens, 1, DType::kFloat32, 0.5F, 1);
    if (!problem.is_linear()) return;
    const float bound = std::sqrt(3 / static_cast<float>(problem.hidden));
    call_[tensor::kWeight] = random(problem.vocab, problem.hidden, problem.dtype, -bound, bound);
    if (problem.bias) call_[tensor::kBias] = random(1, problem.vocab, problem.dtype, -1, 1);
  }

  void place_outputs() {
    const Problem& problem = call_.problem;
    const int tokens = call_.shape.tokens;
    call_[tensor::kLogprobs] = matrix(tokens, 1, DType::kFloat32);
    call_[tensor::kEntropy] = matrix(tokens, 1, DType::kFloat32);
    call_[tensor::kLoss] = matrix(1, 1, DType::kFloat32);
    if (problem.grad_input)
      call_[call_.grad_input_id()] =
          matrix(tokens, problem.is_linear() ? problem.hidden : problem.vocab, problem.dtype);
    if (problem.grad_weight) {
      call_[tensor::kGradWeight] =
          matrix(problem.vocab, problem.hidden,
                 problem.grad_weight_fp32 ? DType::kFloat32 : problem.dtype);
    }
    if (problem.grad_bias) call_[tensor::kGradBias] = matrix(1, problem.vocab, DType::kFloat32);
  }

  void place_all() {
    const head::Buffers sizes =
        head::lay_out(call_.problem, device_.info().target, call_.shape, schedule_);
    hashes_ = reinterpret_cast<abi::u64*>(take(abi::kScratchBlocks * sizeof(abi::u64)));
    evictor_ = reinterpret_cast<abi::u64*>(take(evictor_words() * sizeof(abi::u64)));
    place_inputs();
    const bool reads_saved = call_.problem.is_backward();
    if (reads_saved) saved_.buffer = {.data = take(sizes.saved_bytes), .bytes = sizes.saved_bytes};
    workspace_ = {.data = take(sizes.workspace_bytes), .bytes = sizes.workspace_bytes};
    const size_t outputs_begin = used_ - kGuardBytes;
    if (!reads_saved) saved_.buffer = {.data = take(sizes.saved_bytes), .bytes = sizes.saved_bytes};
    place_outputs();
    output_bytes_ = used_ - outputs_begin;
    if (memory_.data() != nullptr) outputs_ = memory_.data() + outputs_begin;
  }

  const AllReduce no_other_rank_ = [](float* /*data*/, size_t /*count*/, void* /*stream*/) {
    return Status();
  };
  head::Call call_;
  head::Schedule schedule_;
  const kernels::KernelSet& defaults_;
  jit::Device& device_;
  jit::Stream stream_;
  TrialUse use_;

  jit::Memory memory_;
  size_t used_ = 0;
  absl::Status status_;
  SavedState saved_;
  Buffer workspace_;
  abi::u64* hashes_ = nullptr;
  abi::u64* evictor_ = nullptr;
  char* outputs_ = nullptr;
  size_t output_bytes_ = 0;
};

}  // namespace

int rows_at_once(const head::Call& call, const head::Schedule& schedule) {
  return kernels::is_lean(schedule.route) ? call.shape.tokens : schedule.chunk_rows;
}

int trial_tokens(const head::Call& call, const head::Schedule& schedule) {
  const int tokens = std::min(rows_at_once(call, schedule), kMostTrialTokens);
  if (call.problem.is_linear()) return tokens;
  const int64_t rows = kMostTrialLogitBytes / (call.problem.vocab * size_of(call.problem.dtype));
  return static_cast<int>(std::clamp<int64_t>(rows, 1, tokens));
}

absl::StatusOr<std::unique_ptr<Trial>> make_scratch_call(const head::Call& call,
                                                         const head::Schedule& schedule,
                                                         const kernels::KernelSet& defaults,
                                                         jit::Device& device, jit::Stream stream,
                                                         TrialUse use) {
  auto trial = std::make_unique<ScratchCall>(call, schedule, defaults, device, stream, use);
  GRPOJIT_RETURN_IF_ERROR(trial->prepare());
  return trial;
}

}  // namespace grpojit::tune
