// The table of tensors. Argument checks, the C ABI, case files and the Python bindings all walk it.
#pragma once

#include <bit>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "grpojit/tensor.h"
#include "lib/schema/names.h"
#include "templates/head/abi/metrics.h"
#include "templates/objective/args.h"

namespace grpojit {

// Kernels index tokens, blocks and columns with 32 bits.
inline constexpr int64_t kMaxTokens = int64_t{1} << 27;
inline constexpr int64_t kMaxColumns = int64_t{1} << 30;

// A set of dtypes, one bit each.
using DTypes = uint32_t;
constexpr DTypes only(DType dtype) { return 1U << static_cast<int>(dtype); }
inline constexpr DTypes kFloat32 = only(DType::kFloat32);
inline constexpr DTypes kModelFloats = kFloat32 | only(DType::kBFloat16) | only(DType::kFloat16);
inline constexpr DTypes kFloats = kModelFloats | only(DType::kFloat64);
inline constexpr DTypes kIndices = only(DType::kInt32) | only(DType::kInt64);
inline constexpr DTypes kAnyDType = (only(DType::kInt64) << 1) - 1;
// These stand for the dtype of the call's logits or hidden states, and for that of its bias.
inline constexpr DTypes kRowsDType = kAnyDType + 1;
inline constexpr DTypes kBiasDType = kRowsDType << 1;

std::vector<std::string_view> names_in(DTypes dtypes);

enum class Role : uint8_t { kInput, kOutput };

// In the packed layout, each [B, T, ...] is [N, ...].
enum class Axes : uint8_t {
  kLogits,           // [B, T, V]
  kHidden,           // [B, T, H]
  kWeight,           // [V, H]
  kBias,             // [V]
  kToken,            // [B, T]
  kTokenOrSequence,  // [B, T], [B] or [B, 1]
  kSequenceOffsets,  // [B + 1]
  kTokenOffsets,     // [B * T + 1]
  kSupport,          // [B, T, K], or flat beside support_offsets
  kScored,           // [B, T, K], or flat beside score_offsets
  kScalar,           // [] or [1]
  kOwn,              // Its operation checks it.
};

Names names_of(Axes /*type*/);

// A row has the tensor's constant, its name, its role, its axes and its dtypes. The name is that of
// a field in grpojit_args and in the C++ structs, and an operation takes the tensors that its
// struct has. A tensor that the objective reads ends with its place among the loss's operands.
#define GRPOJIT_TENSORS(X)                                                                        \
  X(kLogits, logits, kInput, kLogits, kModelFloats)                                               \
  X(kHidden, hidden, kInput, kHidden, kModelFloats)                                               \
  X(kWeight, weight, kInput, kWeight, kRowsDType)                                                 \
  X(kBias, bias, kInput, kBias, kModelFloats)                                                     \
  X(kTokenIds, token_ids, kInput, kToken, kIndices)                                               \
  X(kMask, mask, kInput, kToken, kAnyDType)                                                       \
  X(kCuSeqlens, cu_seqlens, kInput, kSequenceOffsets, kIndices)                                   \
  X(kSupportIds, support_ids, kInput, kSupport, kIndices)                                         \
  X(kSupportOffsets, support_offsets, kInput, kTokenOffsets, kIndices)                            \
  X(kScoreIds, score_ids, kInput, kScored, kIndices)                                              \
  X(kScoreOffsets, score_offsets, kInput, kTokenOffsets, kIndices)                                \
  X(kTemperature, temperature, kInput, kTokenOrSequence, kFloats)                                 \
  X(kAdvantages, advantages, kInput, kTokenOrSequence, kFloats, kAdvantage)                       \
  X(kOldLogprobs, old_logprobs, kInput, kToken, kFloats, kOldLogprob)                             \
  X(kRefLogprobs, ref_logprobs, kInput, kToken, kFloats, kRefLogprob)                             \
  X(kImportanceWeights, importance_weights, kInput, kTokenOrSequence, kFloats, kImportanceWeight) \
  X(kSamplingLogprobs, sampling_logprobs, kInput, kToken, kFloats, kSamplingLogprob)              \
  X(kTokenWeights, token_weights, kInput, kToken, kFloats, kTokenWeight)                          \
  X(kSurrogateInput, surrogate_input, kInput, kToken, kFloats, kSurrogateInput)                   \
  X(kLossScale, loss_scale, kInput, kScalar, kFloats | kIndices, kLossScale)                      \
  X(kNumItemsInBatch, num_items_in_batch, kInput, kScalar, kFloats | kIndices, kNumItems)         \
  X(kNumSequences, num_sequences, kInput, kScalar, kFloats | kIndices, kNumSequences)             \
  X(kGradLogprobs, grad_logprobs, kInput, kToken, kFloats)                                        \
  X(kGradEntropy, grad_entropy, kInput, kToken, kFloats)                                          \
  X(kGradScoreLogprobs, grad_score_logprobs, kInput, kScored, kFloats)                            \
  X(kSeeds, seeds, kInput, kToken, only(DType::kInt64))                                           \
  X(kPositions, positions, kInput, kToken, kIndices)                                              \
  X(kTopK, top_k, kInput, kTokenOrSequence, kIndices)                                             \
  X(kTopP, top_p, kInput, kTokenOrSequence, kFloats)                                              \
  X(kMinP, min_p, kInput, kTokenOrSequence, kFloats)                                              \
  X(kAllowed, allowed, kInput, kOwn, only(DType::kInt32))                                         \
  X(kRewards, rewards, kInput, kOwn, kAnyDType)                                                   \
  X(kGroupOffsets, group_offsets, kInput, kOwn, kIndices)                                         \
  X(kFactor, factor, kInput, kScalar, kFloats | kIndices)                                         \
  X(kSubtreeEnds, subtree_ends, kInput, kOwn, kIndices)                                           \
  X(kTreeIndex, tree_index, kInput, kOwn, only(DType::kInt32))                                    \
  X(kQ, q, kInput, kOwn, kModelFloats)                                                            \
  X(kK, k, kInput, kOwn, kModelFloats)                                                            \
  X(kV, v, kInput, kOwn, kModelFloats)                                                            \
  X(kSinks, sinks, kInput, kOwn, kFloat32)                                                        \
  X(kGradOutput, grad_output, kInput, kOwn, kModelFloats)                                         \
  X(kTeacherLogits, teacher_logits, kInput, kOwn, kModelFloats)                                   \
  X(kTeacherHidden, teacher_hidden, kInput, kOwn, kModelFloats)                                   \
  X(kTeacherWeight, teacher_weight, kInput, kOwn, kModelFloats)                                   \
  X(kTeacherBias, teacher_bias, kInput, kOwn, kModelFloats)                                       \
  X(kGradDivergence, grad_divergence, kInput, kToken, kFloats)                                    \
  X(kGradient, gradient, kOutput, kOwn, kModelFloats)                                             \
  X(kLogprobs, logprobs, kOutput, kToken, kFloat32)                                               \
  X(kEntropy, entropy, kOutput, kToken, kFloat32)                                                 \
  X(kLogSumSqProbs, log_sum_sq_probs, kOutput, kToken, kFloat32)                                  \
  X(kMeanLogits, mean_logits, kOutput, kToken, kFloat32)                                          \
  X(kIsTop1, is_top1, kOutput, kToken, only(DType::kBool))                                        \
  X(kScoreLogprobs, score_logprobs, kOutput, kScored, kFloat32)                                   \
  X(kSupportSizes, support_sizes, kOutput, kToken, kIndices)                                      \
  X(kTopIds, top_ids, kOutput, kOwn, kIndices)                                                    \
  X(kTopLogprobs, top_logprobs, kOutput, kOwn, kFloat32)                                          \
  X(kGradLogits, grad_logits, kOutput, kLogits, kRowsDType)                                       \
  X(kGradHidden, grad_hidden, kOutput, kHidden, kFloat32 | kRowsDType)                            \
  X(kGradWeight, grad_weight, kOutput, kWeight, kFloat32 | kRowsDType)                            \
  X(kGradBias, grad_bias, kOutput, kBias, kFloat32 | kBiasDType)                                  \
  X(kGradientWork, gradient_work, kOutput, kOwn, kFloat32)                                        \
  X(kOutput, output, kOutput, kOwn, kModelFloats)                                                 \
  X(kLogSumExp, log_sum_exp, kOutput, kOwn, kFloat32)                                             \
  X(kGradQ, grad_q, kOutput, kOwn, kModelFloats)                                                  \
  X(kGradK, grad_k, kOutput, kOwn, kModelFloats)                                                  \
  X(kGradV, grad_v, kOutput, kOwn, kModelFloats)                                                  \
  X(kGradSinks, grad_sinks, kOutput, kOwn, kFloat32)                                              \
  X(kDivergence, divergence, kOutput, kToken, kFloat32)                                           \
  X(kMeanDivergence, mean_divergence, kOutput, kScalar, kFloat32)                                 \
  X(kStatus, status, kOutput, kScalar, only(DType::kInt64))                                       \
  X(kLoss, loss, kOutput, kScalar, kFloat32)

// Calls `X(constant, name, ...)` for each tensor, and then for each metric.
#define GRPOJIT_EVERY_TENSOR(X) GRPOJIT_TENSORS(X) GRPOJIT_METRICS(X)

namespace tensor {

enum Id : uint8_t {
#define GRPOJIT_CONSTANT(id, ...) id,
  GRPOJIT_EVERY_TENSOR(GRPOJIT_CONSTANT)
#undef GRPOJIT_CONSTANT
      kCount
};

constexpr Id of_metric(int metric) {
  return static_cast<Id>(int{kCount} - abi::metric::kCount + metric);
}

}  // namespace tensor

struct TensorInfo {
  tensor::Id id;
  const char* name;
  Role role = Role::kOutput;
  Axes axes = Axes::kScalar;
  DTypes dtypes = kFloat32;
  int operand = -1;             // An `abi::Loss::Index`.
  const char* needs = nullptr;  // Only a metric has this.
};

inline constexpr TensorInfo kTensors[] = {
#define GRPOJIT_TENSOR(constant, field, its_role, its_axes, its_dtypes, ...) \
  {.id = tensor::constant,                                                   \
   .name = #field,                                                           \
   .role = Role::its_role,                                                   \
   .axes = Axes::its_axes,                                                   \
   .dtypes = its_dtypes __VA_OPT__(, .operand = abi::Loss::__VA_ARGS__)},
#define GRPOJIT_METRIC(constant, field, its_needs) \
  {.id = tensor::constant, .name = #field, .needs = (its_needs)},
    GRPOJIT_TENSORS(GRPOJIT_TENSOR) GRPOJIT_METRICS(GRPOJIT_METRIC)
#undef GRPOJIT_METRIC
#undef GRPOJIT_TENSOR
};

// The first input with an output's axes, whose shape the output has. Null for a scalar.
constexpr const TensorInfo* input_shaped_like(const TensorInfo& output) {
  if (output.axes == Axes::kScalar || output.axes == Axes::kOwn) return nullptr;
  for (const TensorInfo& info : kTensors) {
    if (info.role == Role::kInput && info.axes == output.axes) return &info;
  }
  return nullptr;
}

class TensorSet {
 public:
  constexpr TensorSet() = default;
  constexpr TensorSet(std::initializer_list<tensor::Id> ids) {
    for (const tensor::Id id : ids) add(id);
  }

  constexpr void add(tensor::Id id) { words_[id / 64] |= uint64_t{1} << id % 64; }
  constexpr bool contains(tensor::Id id) const { return (words_[id / 64] >> id % 64 & 1) != 0; }

  constexpr TensorSet operator|(TensorSet other) const {
    for (int i = 0; i < kWords; ++i) other.words_[i] |= words_[i];
    return other;
  }

  // In the table's order.
  template <typename Visit>
  constexpr void for_each(Visit visit) const {
    for (int i = 0; i < kWords; ++i) {
      for (uint64_t left = words_[i]; left != 0; left &= left - 1)
        visit(static_cast<tensor::Id>(i * 64 + std::countr_zero(left)));
    }
  }

 private:
  static constexpr int kWords = (tensor::kCount + 63) / 64;

  uint64_t words_[kWords] = {};
};

}  // namespace grpojit
