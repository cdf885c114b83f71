#include "lib/c/arguments.h"

namespace grpojit::c {
namespace {

static_assert(GRPOJIT_INT64 == static_cast<int>(DType::kInt64) &&
              std::size(grpojit_tensor{}.shape) == kMaxRank);

Tensor view(const grpojit_tensor& tensor) {
  if (tensor.data == nullptr && tensor.rank == 0) return {};
  // Calls refuse a view with too many axes by its rank, and read none of them.
  const size_t rank = std::min<uint32_t>(tensor.rank, kMaxRank + 1);
  return {tensor.data, static_cast<DType>(tensor.dtype), std::span(tensor.shape, rank),
          std::span(tensor.strides, tensor.has_strides != 0 ? rank : 0)};
}

Objective objective_of(const grpojit_args& args) {
  Objective objective = or_defaults(args.settings).objective;
  if (const Tensor given = view(args.loss_scale); given.present()) objective.loss_scale = given;
  if (const Tensor given = view(args.num_items_in_batch); given.present())
    objective.num_items_in_batch = given;
  if (const Tensor given = view(args.num_sequences); given.present())
    objective.num_sequences = given;
  return objective;
}

VocabShard shard_of(const grpojit_args& args) {
  VocabShard shard{args.ranks,      args.rank, args.vocab_offset,
                   args.vocab_size, nullptr,   args.keep_grad_hidden_local == 0};
  if (args.all_reduce == nullptr) return shard;
  shard.all_reduce = [&args](float* data, size_t count, void* stream) {
    const int32_t code = args.all_reduce(args.all_reduce_context, data, count, stream);
    return code == 0 ? Status() : Status(StatusCode::kInternal, concat("it returned ", code));
  };
  return shard;
}

Status dispatch(int32_t operation, const grpojit_args& a, SavedState* saved,
                absl::FunctionRef<Status(ArgsRef)> use) {
  const grpojit_settings& settings = or_defaults(a.settings);
  const LogitTransform& transform = settings.transform;
  const Tokens tokens{view(a.token_ids), view(a.mask), view(a.cu_seqlens), a.max_seqlen};
  const Tensor status = view(a.status);
  const auto head = [&] { return Head{view(a.hidden), view(a.weight), view(a.bias)}; };
  const auto upstream = [&] { return Upstream{view(a.grad_logprobs), view(a.grad_entropy)}; };
  const auto gradients = [&] {
    return HeadGradients{view(a.grad_hidden), view(a.grad_weight), view(a.grad_bias),
                         a.accumulate != 0};
  };
  const auto rollout = [&] {
    return Rollout{view(a.advantages),         view(a.old_logprobs),      view(a.ref_logprobs),
                   view(a.importance_weights), view(a.sampling_logprobs), view(a.token_weights)};
  };
  const auto outputs = [&] {
    return LossOutputs{
        view(a.loss),         view(a.logprobs),   view(a.entropy),        view(a.kl),
        view(a.mean_entropy), view(a.clip_ratio), view(a.clip_ratio_low), view(a.clip_ratio_high)};
  };
  switch (operation) {
    case GRPOJIT_LOGPROBS:
      return use(LogprobsArgs{view(a.logits), tokens, transform, view(a.logprobs), view(a.entropy),
                              status, shard_of(a)});
    case GRPOJIT_LOGPROBS_BACKWARD:
      return use(LogprobsBackwardArgs{view(a.logits), tokens, transform, upstream(),
                                      view(a.grad_logits), status, shard_of(a)});
    case GRPOJIT_GRPO_LOSS:
      return use(GrpoLossArgs{view(a.logits), tokens, rollout(), transform, objective_of(a),
                              outputs(), view(a.grad_logits), status, shard_of(a)});
    case GRPOJIT_LINEAR_LOGPROBS:
      return use(LinearLogprobsArgs{head(), tokens, transform, view(a.logprobs), view(a.entropy),
                                    saved, status, shard_of(a)});
    case GRPOJIT_LINEAR_LOGPROBS_BACKWARD:
      return use(LinearLogprobsBackwardArgs{head(), tokens, transform, upstream(), gradients(),
                                            saved, status, shard_of(a)});
    case GRPOJIT_LINEAR_GRPO_LOSS:
      return use(LinearGrpoLossArgs{head(), tokens, rollout(), transform, objective_of(a),
                                    outputs(), gradients(), status, shard_of(a)});
    case GRPOJIT_GROUP_ADVANTAGES:
      return use(GroupAdvantagesArgs{view(a.rewards), settings.advantages.group_size,
                                     view(a.group_offsets), settings.advantages.estimator,
                                     settings.advantages.epsilon, view(a.advantages), status});
    case GRPOJIT_SCALE_GRADIENT:
      return use(ScaleGradientArgs{view(a.gradient), view(a.factor)});
    default:
      return {StatusCode::kInvalidArgument,
              concat("operation is ", operation, ", which is none of its values")};
  }
}

}  // namespace

absl::Status with_arguments(int32_t operation, const grpojit_args* args,
                            absl::FunctionRef<Status(ArgsRef)> use) {
  GRPOJIT_RETURN_IF_ERROR(check_size("args", args));
  if (args->saved == nullptr) return from_public(dispatch(operation, *args, nullptr, use));
  SavedState saved{{args->saved->data, args->saved->bytes}};
  std::ranges::copy(args->saved->contents, saved.contents);
  const Status status = dispatch(operation, *args, &saved, use);
  std::ranges::copy(saved.contents, args->saved->contents);
  return from_public(status);
}

}  // namespace grpojit::c
