#include "tools/commands/model_call.h"

namespace grpojit::tools {

ModelCall::ModelCall(const op::Descriptor& operation, const PrewarmProblem& model, int64_t tokens)
    : settings{.objective = model.objective},
      arguments{.operation = operation.signature.id,
                .transform = &settings.transform,
                .objective = &settings.objective,
                .advantages = &settings.advantages,
                .sampling = &settings.sampling,
                .head = &settings.head,
                .attention = &settings.attention,
                .distillation = &settings.distillation,
                .shard = &whole_} {
  const int64_t positions = tokens % 1024 == 0 ? 1024 : tokens;
  const int64_t sequences = tokens / positions;
  Objective& objective = settings.objective;
  objective.max_completion_length = objective.max_completion_length.value_or(positions);
  if (model.softcap) settings.transform.logit_softcap = 30;
  settings.advantages.group_size = tokens;

  const auto give = [&](std::initializer_list<tensor::Id> ids, DType dtype,
                        std::initializer_list<int64_t> shape) {
    for (const tensor::Id id : ids) {
      if (takes(operation, id)) arguments.tensors.set(id, {nullptr, dtype, shape});
    }
  };
  give({tensor::kLogits, tensor::kGradLogits, tensor::kTeacherLogits}, model.dtype,
       {sequences, positions, model.vocab});
  give({tensor::kHidden, tensor::kGradHidden, tensor::kTeacherHidden}, model.dtype,
       {sequences, positions, model.hidden});
  give({tensor::kWeight, tensor::kGradWeight, tensor::kTeacherWeight}, model.dtype,
       {model.vocab, model.hidden});
  if (model.bias) give({tensor::kBias}, model.dtype, {model.vocab});
  give({tensor::kTokenIds, tensor::kSeeds}, DType::kInt64, {sequences, positions});
  give(
      {tensor::kAdvantages, tensor::kOldLogprobs, tensor::kSamplingLogprobs, tensor::kGradLogprobs},
      DType::kFloat32, {sequences, positions});
  if (objective.beta != 0 || objective.surrogate)
    give({tensor::kRefLogprobs}, DType::kFloat32, {sequences, positions});
  if (takes(operation, tensor::kRewards))
    give({tensor::kRewards, tensor::kAdvantages}, DType::kFloat32, {tokens});
  give({tensor::kGradient}, DType::kFloat32, {tokens});
  give({tensor::kFactor}, DType::kFloat32, {1});
  give({tensor::kSubtreeEnds}, DType::kInt32, {tokens});
  give({tensor::kTreeIndex}, DType::kInt32, {tree_index_size(tokens)});
  give({tensor::kQ, tensor::kK, tensor::kV, tensor::kOutput, tensor::kGradOutput, tensor::kGradQ,
        tensor::kGradK, tensor::kGradV},
       model.dtype, {tokens, 1, 128});
  give({tensor::kLogSumExp}, DType::kFloat32, {1, tokens});
}

}  // namespace grpojit::tools
