#include "lib/ops/loss_arguments.h"

#include <algorithm>

namespace grpojit::ops {
namespace {

using abi::Loss;

abi::Settings launch_settings(const Objective& objective) {
  abi::Settings settings{};
  for (const SettingInfo& setting : all_settings()) {
    if (setting.launch_argument != nullptr)
      settings.*setting.launch_argument = to_float(setting.field.get(&objective).value_or(0));
  }
  if (!objective.delta) settings.delta = to_float(info_of(objective.loss_type).default_delta);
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
  for (const TensorInfo& info : kTensors) {
    if (info.operand >= 0) operands[info.operand].field = checker.call[info.id];
  }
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
  const Aggregation aggregation = objective.aggregation.value_or(type.aggregation);
  if (aggregation == Aggregation::kFixedLength && !objective.max_completion_length &&
      !args.has(tensor::kTokenWeights)) {
    checker.fail(invalid(objective.aggregation ? "fixed_length" : "dr_grpo",
                         " needs max_completion_length"));
  }
  checker.call.loss.normalisers = {
      .world_size = to_float(objective.world_size),
      .max_completion_length = to_float(objective.max_completion_length.value_or(1)),
      .aggregation = static_cast<abi::Aggregation>(aggregation),
      .has_num_items = (objective.num_items_in_batch || args.has(tensor::kNumItemsInBatch)) &&
                       objective.loss_type != LossType::kBnpo,
      .has_num_sequences = objective.num_sequences || args.has(tensor::kNumSequences),
      .entropy_by_token_mean = type.entropy_by_token_mean};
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
  call.problem.objective = *std::move(form);
  const bool has_gradient = std::ranges::any_of(
      std::array{tensor::kGradLogits, tensor::kGradHidden, tensor::kGradWeight, tensor::kGradBias},
      [&](tensor::Id id) { return checker.args.has(id); });
  if (objective.entropy_coef != 0 || mentions(call.problem.objective.user_source, "entropy"))
    checker.need_entropy(has_gradient);
  if (call.problem.objective.entropy_quantile) checker.need_entropy(false);
  call.entropy_quantile = objective.top_entropy_quantile;
  call.loss.settings = launch_settings(objective);
  call.loss.settings.weights_per_sequence = checker.is_per_sequence(tensor::kImportanceWeights);
  take_operands(checker);
  take_normalisers(checker);
}

}  // namespace grpojit::ops
