#include "lib/ops/loss_arguments.h"

#include <algorithm>
#include <limits>

namespace grpojit::ops {
namespace {

using abi::Loss;

abi::Settings launch_settings(const Objective& objective) {
  abi::Settings settings = passed_settings(objective);
  if (!objective.delta) settings.delta = to_float(info_of(objective.loss_type).default_delta);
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
  operands[Loss::kImportanceWeight].otherwise = 1;
  operands[Loss::kLossScale].otherwise = to_float(objective.loss_scale.value);
  if (objective.num_items_in_batch)
    operands[Loss::kNumItems].otherwise = to_float(objective.num_items_in_batch->value);
  if (objective.num_sequences)
    operands[Loss::kNumSequences].otherwise = to_float(objective.num_sequences->value);
}

void take_normalisers(CallChecker& checker) {
  const Arguments& args = checker.args;
  const Objective& objective = *args.objective;
  const LossTypeInfo& type = info_of(objective.loss_type);
  const auto take = [&](std::optional<Aggregation> chosen, Aggregation implied) {
    if (chosen.value_or(implied) == Aggregation::kFixedLength && !objective.max_completion_length)
      checker.fail(invalid(chosen ? "fixed_length" : type.name, " needs max_completion_length"));
    return static_cast<abi::Aggregation>(chosen.value_or(implied));
  };
  const abi::Aggregation aggregation = args.has(tensor::kTokenWeights)
                                           ? abi::Aggregation::kTokenWeights
                                           : take(objective.aggregation, type.aggregation);
  const bool has_num_sequences = objective.num_sequences || args.has(tensor::kNumSequences);
  checker.call.loss.normalisers = {
      .world_size = to_float(objective.world_size),
      .max_completion_length = to_float(objective.max_completion_length.value_or(1)),
      .aggregation = aggregation,
      .kl_aggregation = objective.kl_aggregation ? take(objective.kl_aggregation, {}) : aggregation,
      .entropy_aggregation = take(objective.entropy_aggregation, type.entropy_aggregation),
      .has_num_items = (objective.num_items_in_batch || args.has(tensor::kNumItemsInBatch)) &&
                       objective.loss_type != LossType::kBnpo,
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
  head::Call& call = checker.call;
  absl::StatusOr<ObjectiveForm> form = form_of(objective, checker.args.has(tensor::kRefLogprobs));
  if (!form.ok()) return checker.fail(form.status());
  if (objective.sampler_correction != SamplerCorrection::kNone &&
      !checker.args.has(tensor::kSamplingLogprobs)) {
    checker.fail(invalid("sampler_correction is ", name_of(objective.sampler_correction),
                         ", so sampling_logprobs is needed"));
  }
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
  take_operands(checker);
  take_normalisers(checker);
}

}  // namespace grpojit::ops
