#include "lib/head/loss_arguments.h"

#include <algorithm>
#include <limits>

namespace grpojit::head {
namespace {

using abi::Loss;

abi::Settings launch_settings(const Objective& objective) {
  abi::Settings settings = passed_settings(objective);
  const LossTypeInfo& type = info_of(objective.loss_type);
  settings.epsilon_low = to_float(objective.epsilon_low.value_or(type.epsilon_low));
  settings.epsilon_high = to_float(objective.epsilon_high.value_or(type.epsilon_high));
  settings.delta = to_float(objective.delta.value_or(type.delta));
  constexpr float kNoBound = std::numeric_limits<float>::infinity();
  if (!objective.off_policy_mask_threshold) settings.off_policy_mask_threshold = kNoBound;
  if (!objective.sampler_ratio_max) settings.sampler_ratio_max = kNoBound;
  settings.sampler_correction = static_cast<abi::SamplerCorrection>(objective.sampler_correction);
  settings.sampler_level = static_cast<abi::SamplerLevel>(objective.sampler_level);
  settings.token_level_kl_correction = objective.token_level_kl_correction;
  settings.vespo_drop_zero_weights = objective.vespo_drop_zero_weights;
  static_assert(abi::kUserParameters == kMaxSurrogateParameters);
  if (objective.surrogate) {
    std::ranges::transform(objective.surrogate->parameters, settings.user, to_float,
                           &SurrogateParameter::value);
  }
  return settings;
}

void take_operands(CallChecker& checker) {
  const Objective& objective = *checker.args.objective;
  abi::Operand* operands = checker.call.loss.operands;
  checker.args.tensors.ids().for_each([&](tensor::Id id) {
    if (kTensors[id].operand >= 0) operands[kTensors[id].operand].field = checker.call[id];
  });
  operands[Loss::kImportanceWeight].otherwise = operands[Loss::kNumSequences].otherwise = 1;
  operands[Loss::kLossScale].otherwise = to_float(objective.loss_scale.value);
  if (objective.num_items_in_batch)
    operands[Loss::kNumItems].otherwise = to_float(objective.num_items_in_batch->value);
  if (objective.num_sequences)
    operands[Loss::kNumSequences].otherwise = to_float(objective.num_sequences->value);
}

// Settings that would leave the algorithm doing something else than its name says.
absl::Status check_bounds(const Objective& objective) {
  if (objective.loss_type == LossType::kCispo && !objective.surrogate &&
      objective.epsilon_high.value_or(1) < 1) {
    return invalid("epsilon_high is ", *objective.epsilon_high,
                   ", but under cispo it is the bound of the weight itself, which is 1 on policy; "
                   "pass ",
                   1 + *objective.epsilon_high, ", or leave it out for 5");
  }
  const bool bounded = objective.sampler_ratio_min || objective.sampler_ratio_max;
  if (bounded == (objective.sampler_correction != SamplerCorrection::kNone))
    return absl::OkStatus();
  if (bounded) {
    return invalid(objective.sampler_ratio_max ? "sampler_ratio_max" : "sampler_ratio_min",
                   " bounds nothing without a sampler_correction; set that to truncate or mask");
  }
  return invalid("sampler_correction is ", name_of(objective.sampler_correction),
                 ", so it needs sampler_ratio_max or sampler_ratio_min; a usual maximum is 2, and "
                 "inf bounds nothing");
}

void take_normalisers(CallChecker& checker) {
  const Arguments& args = checker.args;
  const Objective& objective = *args.objective;
  const LossTypeInfo& type = info_of(objective.loss_type);
  const bool has_num_items = objective.num_items_in_batch || args.has(tensor::kNumItemsInBatch);
  const bool has_num_sequences = objective.num_sequences || args.has(tensor::kNumSequences);
  const bool is_part = has_num_items || has_num_sequences || objective.world_size != 1;

  // A part that fell back on its own count would not add up with the others.
  const auto take = [&](const char* term, Aggregation aggregation, bool is_used) {
    if (aggregation == Aggregation::kFixedLength && !objective.max_completion_length) {
      checker.fail(invalid(aggregation == type.aggregation ? type.name : "fixed_length",
                           " needs max_completion_length"));
    }
    const bool by_tokens = aggregation == Aggregation::kTokenMean;
    if (is_part && is_used && aggregation < Aggregation::kTokenSum &&
        !(by_tokens ? has_num_items : has_num_sequences)) {
      checker.fail(invalid(has_num_items ? "num_items_in_batch"
                                         : (has_num_sequences ? "num_sequences" : "world_size"),
                           " makes this call a part of a larger batch, and ", term, " is a ",
                           name_of(aggregation), ", so pass the whole batch's ",
                           by_tokens ? "num_items_in_batch" : "num_sequences", " too"));
    }
    return static_cast<abi::Aggregation>(aggregation);
  };
  const abi::Aggregation aggregation =
      args.has(tensor::kTokenWeights)
          ? abi::Aggregation::kTokenWeights
          : take("the loss", objective.aggregation.value_or(type.aggregation), true);
  const bool adds_up = is_part && aggregation < abi::Aggregation::kMicroBatchTokenMean;
  const Aggregation of_entropy = objective.entropy_aggregation.value_or(
      adds_up ? Aggregation::kTokenMean : type.entropy_aggregation);
  checker.call.loss.normalisers = {
      .world_size = to_float(objective.world_size),
      .max_completion_length = to_float(objective.max_completion_length.value_or(1)),
      .aggregation = aggregation,
      .kl_aggregation = objective.kl_aggregation
                            ? take("the KL term", *objective.kl_aggregation, objective.beta != 0)
                            : aggregation,
      .entropy_aggregation = take("the entropy term", of_entropy, objective.entropy_coef != 0),
      .has_num_items = has_num_items,
      .has_num_sequences = has_num_sequences,
      .skips_empty_sequences = !objective.count_empty_sequences && !has_num_sequences};
}

}  // namespace

void require_sequences(CallChecker& checker, tensor::Id rows) {
  if (checker.args[rows].rank == 2 && !checker.args.has(tensor::kCuSeqlens))
    checker.fail(invalid("the batch has one axis of tokens, so cu_seqlens is needed"));
}

void take_loss(CallChecker& checker) {
  if (!checker.ok()) return;
  const Objective& objective = *checker.args.objective;
  Call& call = checker.call;
  absl::StatusOr<ObjectiveForm> form = form_of(objective, checker.args.has(tensor::kRefLogprobs));
  if (!form.ok()) return checker.fail(form.status());
  if (objective.sampler_correction != SamplerCorrection::kNone &&
      !checker.args.has(tensor::kSamplingLogprobs)) {
    checker.fail(invalid("sampler_correction is ", name_of(objective.sampler_correction),
                         ", so sampling_logprobs is needed"));
  }
  checker.fail(check_bounds(objective));
  if (form->surrogate_reads("surrogate_input") && !checker.args.has(tensor::kSurrogateInput))
    checker.fail(invalid("the surrogate reads surrogate_input, so it needs that tensor"));
  call.problem.objective = *std::move(form);
  const bool has_gradient = std::ranges::any_of(
      std::array{tensor::kGradLogits, tensor::kGradHidden, tensor::kGradWeight, tensor::kGradBias},
      [&](tensor::Id id) { return checker.args.has(id); });
  if (objective.entropy_coef != 0 || call.problem.objective.surrogate_reads("entropy"))
    checker.need_entropy(has_gradient);
  if (call.problem.objective.entropy_quantile) checker.need_entropy(false);
  call.entropy_quantile = objective.top_entropy_quantile;
  call.loss.settings = launch_settings(objective);
  call.loss.settings.weights_per_sequence = checker.is_per_sequence(tensor::kImportanceWeights);
  take_token_weights(checker);
}

void take_token_weights(CallChecker& checker) {
  take_operands(checker);
  take_normalisers(checker);
}

}  // namespace grpojit::head
