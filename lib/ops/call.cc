#include "lib/head/call.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "lib/base/elements.h"
#include "lib/ops/tensor_checker.h"
#include "lib/schema/settings.h"

namespace grpojit::ops {
namespace {

using abi::Loss;

constexpr DTypes kFloat32 = only(DType::kFloat32);

bool is_aligned(const abi::Field& field) {
  return (reinterpret_cast<intptr_t>(field.data) | field.sequence_stride | field.position_stride) %
             abi::kPackBytes ==
         0;
}

float to_float(double value) {
  constexpr double kLargest = std::numeric_limits<float>::max();
  return static_cast<float>(std::clamp(value, -kLargest, kLargest));
}

abi::Settings settings_of(const Objective& objective) {
  const bool dppo = objective.loss_type == LossType::kDppo;
  abi::Settings settings{
      .epsilon_low = to_float(objective.epsilon_low),
      .epsilon_high = to_float(objective.epsilon_high),
      .delta =
          to_float(objective.delta.value_or(dppo ? 20 : std::numeric_limits<double>::infinity())),
      .beta = to_float(objective.beta),
      .entropy_coef = to_float(objective.entropy_coef),
      .off_policy_mask_threshold = to_float(objective.off_policy_mask_threshold.value_or(0)),
      .cispo_floor = to_float(objective.cispo_floor),
      .sapo_temperature_pos = to_float(objective.sapo_temperature_pos),
      .sapo_temperature_neg = to_float(objective.sapo_temperature_neg),
      .vespo_k_pos = to_float(objective.vespo_k_pos),
      .vespo_lambda_pos = to_float(objective.vespo_lambda_pos),
      .vespo_k_neg = to_float(objective.vespo_k_neg),
      .vespo_lambda_neg = to_float(objective.vespo_lambda_neg)};
  static_assert(abi::kUserParameters == kMaxSurrogateParameters);
  if (objective.surrogate) {
    std::ranges::transform(objective.surrogate->parameters, settings.user, to_float,
                           &SurrogateParameter::value);
  }
  return settings;
}

class CallBuilder {
 public:
  CallBuilder(Purpose purpose, Call& call) : check_(purpose), call_(call), problem_(call.problem) {}

  const absl::Status& status() const { return check_.status(); }

  void add(const LogprobsArgs& args) {
    add_logits(Op::kLogprobs, args);
    add_token_outputs(args.logprobs, args.entropy);
  }

  void add(const LogprobsBackwardArgs& args) {
    add_logits(Op::kLogprobsBackward, args);
    add_upstream(args.upstream);
    check_.require(output("grad_logits", args.grad_logits));
    add_logit_gradient(args.logits, args.grad_logits);
  }

  void add(const GrpoLossArgs& args) {
    add_logits(Op::kGrpoLoss, args);
    add_loss(args);
    add_logit_gradient(args.logits, args.grad_logits);
  }

  void add(const LinearLogprobsArgs& args) {
    add_head(Op::kLinearLogprobs, args);
    add_token_outputs(args.logprobs, args.entropy);
    add_saved(args.saved);
  }

  void add(const LinearLogprobsBackwardArgs& args) {
    add_head(Op::kLinearLogprobsBackward, args);
    add_upstream(args.upstream);
    add_head_gradients(args.head, args.gradients, args.shard);
    if (!problem_.has_gradient())
      check_.fail(invalid("grad_hidden, grad_weight and grad_bias are all missing"));
    add_saved(args.saved);
  }

  void add(const LinearGrpoLossArgs& args) {
    add_head(Op::kLinearGrpoLoss, args);
    add_loss(args);
    add_head_gradients(args.head, args.gradients, args.shard);
  }

  void add(const GroupAdvantagesArgs& args) {
    problem_.op = Op::kGroupAdvantages;
    abi::AdvantagesArgs& kernel = call_.advantages;
    const Named rewards = input("rewards", args.rewards);
    const Named offsets = input("group_offsets", args.group_offsets);
    const Named advantages = output("advantages", args.advantages);
    kernel.count = check_.length_of(rewards, "[B]", 0);
    kernel.rewards = check_.vector(rewards, kFloats, kernel.count);
    check_.require(advantages);
    kernel.advantages = check_.vector(advantages, kFloat32, kernel.count);
    check_.forbid_overlap(advantages, rewards);
    if (args.group_offsets.present() == (args.group_size != 0)) {
      check_.fail(invalid("give one of group_size and group_offsets"));
    } else if (args.group_offsets.present()) {
      kernel.groups = check_.length_of(offsets, "[groups + 1]", 1) - 1;
      kernel.offsets = check_.vector(offsets, kIndices, kernel.groups + 1);
    } else if (args.group_size < 0 || args.group_size > kMaxTokens ||
               kernel.count % args.group_size != 0) {
      check_.fail(invalid("group_size is ", args.group_size, ", which does not divide the ",
                          kernel.count, " rewards"));
    } else {
      kernel.group_size = static_cast<int>(args.group_size);
      kernel.groups = kernel.count / kernel.group_size;
    }
    if (!is_named(args.estimator)) check_.fail(invalid("estimator is none of its values"));
    if (!(args.epsilon >= 0) || std::isinf(args.epsilon)) {
      check_.fail(invalid("epsilon is ", args.epsilon, "; wanted a finite number, 0 or more"));
    }
    kernel.estimator = static_cast<abi::AdvantageEstimator>(args.estimator);
    kernel.epsilon = args.epsilon;
    add_status(args.status);
    kernel.status = call_.status;
    call_.shape.tokens = kernel.count;
  }

  void add(const ScaleGradientArgs& args) {
    problem_.op = Op::kScaleGradient;
    const Named factor = input("factor", args.factor);
    check_.require(factor);
    call_.scale.factor.field = check_.one_element(factor, kFloats | kIndices);
    call_.scale.gradient =
        check_.dense(output("gradient", args.gradient), kModelFloats, call_.scale.count);
  }

 private:
  void add_shard(const VocabShard& shard, int32_t width) {
    problem_.vocab = width;
    call_.shard = {.whole_vocab = width, .columns = width};
    if (shard.ranks == 0 || !check_.ok()) return;
    const auto in_range = [&](const char* name, int64_t value, int64_t least, int64_t most) {
      if (value < least || value > most)
        check_.fail(invalid(name, " is ", value, "; wanted from ", least, " to ", most));
    };
    in_range("ranks", shard.ranks, 0, kMaxRanks);
    in_range("rank", shard.rank, 0, int64_t{shard.ranks} - 1);
    in_range("vocab_size", shard.vocab_size, 1, kMaxColumns);
    in_range("vocab_offset", shard.vocab_offset, 0, kMaxColumns);
    if (!shard.all_reduce) check_.fail(invalid("all_reduce is missing"));
    if (!check_.ok()) return;
    const auto columns =
        static_cast<int>(std::clamp<int64_t>(shard.vocab_size - shard.vocab_offset, 0, width));
    call_.shard = {shard.rank,
                   static_cast<int>(shard.vocab_offset),
                   static_cast<int>(shard.vocab_size),
                   columns,
                   width - columns,
                   &shard.all_reduce};
    call_.shape.ranks = shard.ranks;
    problem_.sharded = true;
    problem_.vocab = std::max(columns, 1);
  }

  // The V of the caller's tensors.
  int32_t width() const { return call_.shard.columns + call_.shard.padding; }

  // Returns the length of the rows.
  template <typename Args>
  int32_t add_rows(Op op, const Named& rows, const char* columns_name, const Args& args) {
    problem_.op = op;
    const Named offsets = input("cu_seqlens", args.tokens.cu_seqlens);
    check_.set_batch(rows, columns_name, offsets, args.tokens.max_seqlen);
    if (!check_.ok()) return 0;
    const auto columns = static_cast<int32_t>(rows.tensor.shape[rows.tensor.rank - 1]);
    call_.shape = check_.shape();
    call_.input = check_.token_rows(rows, kModelFloats, columns);
    if (check_.ok()) problem_.dtype = rows.tensor.dtype;

    const Named ids = input("token_ids", args.tokens.token_ids);
    check_.require(ids);
    call_.token_ids = check_.per_token(ids, kIndices);
    call_.mask = check_.per_token(input("mask", args.tokens.mask), kAnyDType);
    call_.offsets = check_.vector(offsets, kIndices, call_.shape.sequences + 1);
    add_transform(args.transform);
    add_status(args.status);
    return columns;
  }

  template <typename Args>
  void add_logits(Op op, const Args& args) {
    add_shard(args.shard, add_rows(op, input("logits", args.logits), "V", args));
    // A single row has no stride to tell by, and must not compile anew.
    problem_.aligned =
        is_aligned(call_.input) && problem_.vocab * size_of(problem_.dtype) % abi::kPackBytes == 0;
  }

  template <typename Args>
  void add_head(Op op, const Args& args) {
    const Head& head = args.head;
    problem_.hidden = add_rows(op, input("hidden", head.hidden), "H", args);
    const Named weight = input("weight", head.weight);
    check_.require(weight);
    const int64_t vocab = head.weight.shape[0];
    if (head.weight.rank != 2 || head.weight.shape[1] != problem_.hidden || vocab < 1 ||
        vocab > kMaxColumns) {
      return check_.fail_shape(
          weight, concat("[V, ", problem_.hidden, "], with V from 1 to ", kMaxColumns));
    }
    add_shard(args.shard, static_cast<int32_t>(vocab));
    call_.weight = check_.matrix(weight, only(problem_.dtype), vocab, problem_.hidden);
    call_.bias = check_.contiguous_vector(input("bias", head.bias), kModelFloats, vocab);
    problem_.bias = head.bias.present();
    problem_.aligned = is_aligned(call_.weight) &&
                       problem_.hidden * size_of(problem_.dtype) % abi::kPackBytes == 0;
  }

  void add_transform(const LogitTransform& transform) {
    check_.fail(check_settings(transform));
    if (!check_.ok()) return;
    problem_.softcap = transform.logit_softcap.has_value();
    const double unit = transform.logit_softcap.value_or(transform.logit_scale);
    call_.transform = {to_float(unit / transform.temperature * std::numbers::log2e),
                       to_float(transform.logit_scale / unit),
                       to_float(transform.logit_scale / transform.temperature)};
  }

  void add_status(const Tensor& status) {
    call_.status = reinterpret_cast<abi::i64*>(
        check_.one_element(output("status", status), only(DType::kInt64)).data);
  }

  void add_saved(SavedState* saved) {
    call_.saved = saved;
    problem_.saved = saved != nullptr;
  }

  void add_token_outputs(const Tensor& logprobs, const Tensor& entropy) {
    call_.outputs = {check_.per_token(output("logprobs", logprobs), kFloat32),
                     check_.per_token(output("entropy", entropy), kFloat32)};
  }

  void add_upstream(const Upstream& upstream) {
    call_.upstream = {check_.per_token(input("grad_logprobs", upstream.grad_logprobs), kFloats),
                      check_.per_token(input("grad_entropy", upstream.grad_entropy), kFloats)};
  }

  void add_logit_gradient(const ConstTensor& logits, const Tensor& gradient) {
    if (!gradient.present()) return;
    const Named named = output("grad_logits", gradient);
    problem_.grad_input = true;
    call_.grad_input = check_.token_rows(named, only(problem_.dtype), width());
    problem_.aligned = problem_.aligned && is_aligned(call_.grad_input);
    const bool in_place = call_.grad_input.data == call_.input.data &&
                          call_.grad_input.sequence_stride == call_.input.sequence_stride &&
                          call_.grad_input.position_stride == call_.input.position_stride;
    if (!in_place)
      check_.forbid_overlap(named, input("logits without being the same view", logits));
  }

  void add_head_gradients(const Head& head, const HeadGradients& gradients,
                          const VocabShard& shard) {
    const Named hidden = output("grad_hidden", gradients.grad_hidden);
    const Named weight = output("grad_weight", gradients.grad_weight);
    const Named bias = output("grad_bias", gradients.grad_bias);
    if (gradients.grad_bias.present() && !head.bias.present())
      check_.fail(invalid("grad_bias is wanted, but there is no bias"));
    if (!check_.ok()) return;
    const auto dtypes = [&](const ConstTensor& of) {
      return gradients.accumulate || !of.present() ? kFloat32 : kFloat32 | only(of.dtype);
    };
    call_.grad_input = check_.token_rows(hidden, kFloat32 | only(problem_.dtype), problem_.hidden);
    call_.grad_weight = check_.matrix(weight, dtypes(head.weight), width(), problem_.hidden);
    call_.grad_bias = check_.contiguous_vector(bias, dtypes(head.bias), width());
    call_.accumulate = gradients.accumulate;
    problem_.grad_input = hidden.tensor.present();
    problem_.sums_grad_hidden = problem_.sharded && problem_.grad_input && shard.sum_grad_hidden;
    problem_.grad_weight = weight.tensor.present();
    problem_.grad_weight_fp32 = problem_.grad_weight && weight.tensor.dtype == DType::kFloat32;
    problem_.grad_bias = bias.tensor.present();
    for (const Named* written : {&hidden, &weight}) {
      check_.forbid_overlap(*written, input("hidden", head.hidden));
      check_.forbid_overlap(*written, input("weight", head.weight));
    }
  }

  abi::Operand scalar(const char* name, const std::optional<Scalar>& given) {
    if (!given) return {};
    return {check_.one_element(input(name, given->tensor), kFloats | kIndices),
            to_float(given->value)};
  }

  void add_normalisers(const Objective& objective, bool has_token_weights) {
    const LossTypeInfo& type = info_of(objective.loss_type);
    const Aggregation aggregation = objective.aggregation.value_or(type.aggregation);
    if (aggregation == Aggregation::kFixedLength && !objective.max_completion_length &&
        !has_token_weights) {
      check_.fail(invalid(objective.aggregation ? "fixed_length" : "dr_grpo",
                          " needs max_completion_length"));
    }
    const bool has_num_items =
        objective.num_items_in_batch && objective.loss_type != LossType::kBnpo;
    abi::Operand* operands = call_.loss.operands;
    operands[Loss::kLossScale] = scalar("loss_scale", objective.loss_scale);
    if (has_num_items)
      operands[Loss::kNumItems] = scalar("num_items_in_batch", objective.num_items_in_batch);
    operands[Loss::kNumSequences] = scalar("num_sequences", objective.num_sequences);
    call_.loss.normalisers = {to_float(objective.world_size),
                              to_float(objective.max_completion_length.value_or(1)),
                              static_cast<abi::Aggregation>(aggregation),
                              has_num_items,
                              objective.num_sequences.has_value(),
                              type.entropy_by_token_mean};
  }

  void add_rollout(const Rollout& rollout) {
    abi::Operand* operands = call_.loss.operands;
    const auto per_token = [&](Loss::Index index, const char* name, const ConstTensor& tensor) {
      if (tensor.present()) operands[index].field = check_.per_token(input(name, tensor), kFloats);
    };
    const Named advantages = input("advantages", rollout.advantages);
    check_.require(advantages);
    operands[Loss::kAdvantage].field = check_.per_token_or_sequence(advantages, kFloats);
    per_token(Loss::kOldLogprob, "old_logprobs", rollout.old_logprobs);
    per_token(Loss::kRefLogprob, "ref_logprobs", rollout.ref_logprobs);
    operands[Loss::kImportanceWeight] = {
        check_.per_token_or_sequence(input("importance_weights", rollout.importance_weights),
                                     kFloats, &call_.loss.settings.weights_per_sequence),
        1};
    per_token(Loss::kSamplingLogprob, "sampling_logprobs", rollout.sampling_logprobs);
    per_token(Loss::kTokenWeight, "token_weights", rollout.token_weights);
  }

  void add_metrics(const LossOutputs& outputs) {
    const auto metric = [&](const char* name, const Tensor& tensor) {
      return reinterpret_cast<float*>(check_.one_element(output(name, tensor), kFloat32).data);
    };
    call_.metrics = {{},
                     call_.loss.operands[Loss::kLossScale],
                     metric("loss", outputs.loss),
                     metric("kl", outputs.kl),
                     metric("mean_entropy", outputs.mean_entropy),
                     metric("clip_ratio", outputs.clip_ratio),
                     metric("clip_ratio_low", outputs.clip_ratio_low),
                     metric("clip_ratio_high", outputs.clip_ratio_high)};
  }

  template <typename Args>
  void add_loss(const Args& args) {
    if (check_.is_flat() && !args.tokens.cu_seqlens.present()) {
      check_.fail(invalid("the batch has one axis of tokens, so cu_seqlens is needed"));
    }
    if (!check_.ok()) return;
    absl::StatusOr<ObjectiveForm> form =
        form_of(args.objective, args.rollout.ref_logprobs.present());
    if (!form.ok()) return check_.fail(form.status());
    problem_.objective = *std::move(form);
    call_.loss.settings = settings_of(args.objective);
    call_.entropy_quantile = args.objective.top_entropy_quantile;
    add_normalisers(args.objective, args.rollout.token_weights.present());
    add_rollout(args.rollout);
    add_token_outputs(args.outputs.logprobs, args.outputs.entropy);
    add_metrics(args.outputs);
  }

  TensorChecker check_;
  Call& call_;
  Problem& problem_;
};

}  // namespace

absl::Status describe_call(ArgsRef args, Purpose purpose, Call& call) {
  CallBuilder builder(purpose, call);
  std::visit([&](const auto* of_operation) { builder.add(*of_operation); }, args.pointer());
  return builder.status();
}

}  // namespace grpojit::ops
