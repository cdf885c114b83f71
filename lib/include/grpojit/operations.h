// The arguments of each operation.
//
// B sequences have T positions each, over a vocabulary of V and a hidden size of H. In the packed
// layout every [B, T, ...] is [N, ...]. Position t predicts `token_ids[t]`: nothing is shifted.
// Tensors take any strides, except that a V or H axis must be contiguous. Every output is
// optional, and work that only an absent output needs is not done. Nothing at a masked position
// is read, and its outputs and gradients are 0.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "grpojit/export.h"
#include "grpojit/objective.h"
#include "grpojit/tensor.h"

namespace grpojit {

// Each operation's struct of arguments names it in `kOperation`.
enum class Operation : int32_t {
  kLogprobs = 0,
  kLogprobsBackward = 1,
  kGrpoLoss = 2,
  kLinearLogprobs = 3,
  kLinearLogprobsBackward = 4,
  kLinearGrpoLoss = 5,
  kGroupAdvantages = 6,
  kScaleGradient = 7,
  kSample = 8,
  kLinearSample = 9,
  kIndexTree = 10,
  kTreeAttention = 11,
  kTreeAttentionBackward = 12,
  kDivergence = 13,
  kDivergenceBackward = 14,
  kLinearDivergence = 15,
  kLinearDivergenceBackward = 16,
  kLinearDivergenceLoss = 17,
};

// In a token's `support_ids`, it stands for every id. A sampler puts it in the last place of a
// support that does not fit.
inline constexpr int32_t kWholeVocabulary = 0x7fffffff;

struct Tokens {
  ConstTensor token_ids;   // [B, T], int32 or int64.
  ConstTensor mask;        // [B, T], any dtype; non-zero is live. Optional.
  ConstTensor cu_seqlens;  // [B + 1], from 0 to N. The losses need it in the packed layout.
  int64_t max_seqlen = 0;  // Packed only: no sequence is longer. 0 means unknown.

  // The ids that the sampler could draw. With them, log-probs are normalised over each token's
  // support and its own id. They are [B, T, K], padded with negative ids, or flat with offsets.
  // They may come in any order, and a repeated one counts once. int32 or int64.
  ConstTensor support_ids;
  ConstTensor support_offsets;  // [B * T + 1], from 0 to at most the number of flat ids.
  ConstTensor temperature;      // [B], [B, 1] or [B, T]. Replaces the transform's.
};

// More ids whose log-probs are wanted, in either layout of `support_ids`.
struct ScoredIds {
  ConstTensor score_ids;
  ConstTensor score_offsets;
};

// More outputs of a log-prob operation. The first three are [B, T], are of the whole vocabulary
// even under a support, and have no gradient.
struct TokenStats {
  Tensor log_sum_sq_probs;  // fp32.
  Tensor mean_logits;       // fp32, after the transform.
  Tensor is_top1;           // bool. A tie goes to the lower id.
  Tensor score_logprobs;    // fp32, shaped like `score_ids`; 0 at padding.
};

// What the sampler and the reward produced. Any floating-point dtype.
struct Rollout {
  ConstTensor advantages;          // [B], [B, 1] or [B, T].
  ConstTensor old_logprobs;        // [B, T]. Absent means on-policy.
  ConstTensor ref_logprobs;        // [B, T]. Needed when `beta` is not 0.
  ConstTensor importance_weights;  // [B], [B, 1] or [B, T]. Optional.
  ConstTensor sampling_logprobs;   // [B, T]. Absent means old; NaN, that a token has none.
  ConstTensor token_weights;       // [B, T]. Optional; replaces the aggregation's weights.
  ConstTensor surrogate_input;     // [B, T], for a user's surrogate that reads it.
};

// The language-model head: logits = hidden * weight^T + bias.
struct Head {
  ConstTensor hidden;  // [B, T, H], fp32, bf16 or fp16.
  ConstTensor weight;  // [V, H], of the same dtype, or fp32 beside bf16 hidden states.
  ConstTensor bias;    // [V]. Optional.
  // No backward will want `grad_weight` or `grad_bias`. That lets `linear_logprobs` and its
  // backward take two GEMMs in little memory.
  bool frozen = false;
  // The relative error, in norm, that leaving work out may add to `grad_hidden` and to
  // `grad_weight`. No other result changes by a bit. docs/numerics.md says when to use it.
  double gradient_tolerance = 0;
};

// Each has its input's shape, and its input's dtype or fp32. None may overlap an input.
struct HeadGradients {
  Tensor grad_hidden;
  Tensor grad_weight;
  Tensor grad_bias;
  bool accumulate = false;  // Add to `grad_weight` and `grad_bias`, which must then be fp32.
  // [2], fp32: the shares of the exact GEMMs for `grad_hidden` and `grad_weight` that were done.
  Tensor gradient_work;
};

// The gradients that reach a backward call. An absent one is 0.
struct Upstream {
  ConstTensor grad_logprobs;        // [B, T].
  ConstTensor grad_entropy;         // [B, T].
  ConstTensor grad_score_logprobs;  // Shaped like `score_ids`.
};

// All fp32. Metrics have one element, and are taken over the call's live tokens.
struct LossOutputs {
  Tensor loss;
  Tensor logprobs;  // [B, T].
  Tensor entropy;   // [B, T].
  Tensor kl;
  Tensor mean_entropy;
  Tensor clip_ratio;
  Tensor clip_ratio_low;
  Tensor clip_ratio_high;
  Tensor approx_kl;
  Tensor sampler_kl;
  Tensor least_sampler_ratio;
  Tensor mean_sampler_ratio;
  Tensor greatest_sampler_ratio;
  Tensor sampler_cut_ratio;
};

// What one `linear_logprobs` or `linear_divergence` call keeps for its backward. The caller owns
// it, gives it `Plan::saved_bytes()` of memory, and uses it from one thread at a time. The first
// backward consumes the stored scores; a later one computes them again. Under a support nothing is
// kept.
struct SavedState {
  Buffer buffer;
  uint64_t contents[4] = {};  // The library's record of what `buffer` holds.
};

// Sums `count` floats over all ranks, in place and in order on `stream`. Every rank must get the
// same bits. `data` lies in the call's workspace or saved state.
using AllReduce = std::function<Status(float* data, size_t count, void* stream)>;

// This rank's part of a vocabulary that is split across ranks. The V of each tensor is then the
// shard's, and ids are those of the whole. All ranks make the same calls, with the same tokens,
// settings and wanted outputs, and each gets the whole vocabulary's results.
struct VocabShard {
  int32_t ranks = 0;  // 0 if the vocabulary is whole.
  int32_t rank = 0;
  int64_t vocab_offset = 0;  // The id of the shard's first column.
  int64_t vocab_size = 0;    // Of the whole. Columns past it are padding: unread, with gradient 0.
  AllReduce all_reduce;
  bool sum_grad_hidden = true;  // Otherwise `grad_hidden` is this rank's term of the sum.
};

// In each operation, `status` is an optional int64 with one element: see `decode_status_word`.

struct LogprobsArgs {
  static constexpr Operation kOperation = Operation::kLogprobs;

  ConstTensor logits;  // [B, T, V], fp32, bf16 or fp16.
  Tokens tokens;
  LogitTransform transform;
  Tensor logprobs;  // [B, T], fp32.
  Tensor entropy;   // [B, T], fp32.
  Tensor status;
  VocabShard shard;
  ScoredIds scored;
  TokenStats stats;
};

struct LogprobsBackwardArgs {
  static constexpr Operation kOperation = Operation::kLogprobsBackward;

  ConstTensor logits;
  Tokens tokens;
  LogitTransform transform;
  Upstream upstream;
  Tensor grad_logits;  // Required. Pass `logits` itself to overwrite it.
  Tensor status;
  VocabShard shard;
  ScoredIds scored;
};

struct GrpoLossArgs {
  static constexpr Operation kOperation = Operation::kGrpoLoss;

  ConstTensor logits;
  Tokens tokens;
  Rollout rollout;
  LogitTransform transform;
  Objective objective;
  LossOutputs outputs;
  Tensor grad_logits;  // Pass `logits` itself to overwrite it.
  Tensor status;
  VocabShard shard;
};

struct LinearLogprobsArgs {
  static constexpr Operation kOperation = Operation::kLinearLogprobs;

  Head head;
  Tokens tokens;
  LogitTransform transform;
  Tensor logprobs;
  Tensor entropy;
  SavedState* saved = nullptr;  // Give one if a backward will follow.
  Tensor status;
  VocabShard shard;
  ScoredIds scored;
  TokenStats stats;
};

// `head`, `tokens` and `transform` must be those of the forward call.
struct LinearLogprobsBackwardArgs {
  static constexpr Operation kOperation = Operation::kLinearLogprobsBackward;

  Head head;
  Tokens tokens;
  LogitTransform transform;
  Upstream upstream;
  HeadGradients gradients;
  SavedState* saved = nullptr;  // Without one, the forward product is computed again.
  Tensor status;
  VocabShard shard;
  ScoredIds scored;
};

struct LinearGrpoLossArgs {
  static constexpr Operation kOperation = Operation::kLinearGrpoLoss;

  Head head;
  Tokens tokens;
  Rollout rollout;
  LogitTransform transform;
  Objective objective;
  LossOutputs outputs;
  HeadGradients gradients;
  Tensor status;
  VocabShard shard;
};

// What a row's draw follows from. Rows are [B, T] or [N]. docs/sampling.md has the details.
struct Sampling {
  ConstTensor seeds;      // [B, T], int64. Required.
  ConstTensor positions;  // [B, T], int32 or int64. Absent means 0.
  // [B], [B, 1] or [B, T]. Replaces the transform's. In either, 0 is greedy.
  ConstTensor temperature;
  // The filters, in the order in which they apply. Each is a number, or a tensor like that one.
  Scalar top_k = 0.0;  // 0 or -1 keeps all. A tensor is int32 or int64.
  Scalar top_p = 1.0;
  Scalar min_p = 0.0;
  // [B, T, ceil(V / 32)], int32. Bit i % 32 of word i / 32 is set if id i may be drawn.
  ConstTensor allowed;
};

// All are of the distribution that was drawn from. Ids and sizes are int32 or int64.
struct Samples {
  Tensor token_ids;  // [B, T]. Required.
  Tensor logprobs;   // [B, T], fp32.
  Tensor entropy;    // [B, T], fp32.
  // [B, T, K]: the ids that could be drawn, best first, padded with -1. If there are more than K,
  // the last place has `kWholeVocabulary`.
  Tensor support_ids;
  Tensor support_sizes;  // [B, T]: how many there were, even if that is more than K.
  Tensor top_ids;        // Like `support_ids`, with a K of its own.
  Tensor top_logprobs;   // Shaped like `top_ids`, fp32; -inf at padding.
};

struct SampleArgs {
  static constexpr Operation kOperation = Operation::kSample;

  ConstTensor logits;
  Sampling sampling;
  LogitTransform transform;
  Samples outputs;
  Tensor status;
};

struct LinearSampleArgs {
  static constexpr Operation kOperation = Operation::kLinearSample;

  Head head;
  Sampling sampling;
  LogitTransform transform;
  Samples outputs;
  Tensor status;
};

enum class AdvantageEstimator : int32_t {
  kGrpo = 0,         // (r - group mean) / (group standard deviation + epsilon)
  kDrGrpo = 1,       // r - group mean
  kBatchScaled = 2,  // (r - group mean) / (batch standard deviation + epsilon)
  kLeaveOneOut = 3,  // r - the mean of the group's other rewards
  kGpg = 4,          // kDrGrpo, divided by the share of the batch's rewards that are not 0.
  kPassAtK = 5,      // For a group's best, its lead over the next / (group deviation + epsilon).
  kUnscaledPassAtK = 6,  // The lead itself.
};

// A NaN reward is left out of every mean and deviation, and its advantage is 0.
struct GroupAdvantagesArgs {
  static constexpr Operation kOperation = Operation::kGroupAdvantages;

  ConstTensor rewards;        // [B], of any dtype, with each group's next to each other.
  int64_t group_size = 0;     // For even groups. Give this or `group_offsets`.
  ConstTensor group_offsets;  // [groups + 1], from 0 to B.
  AdvantageEstimator estimator = AdvantageEstimator::kGrpo;
  double epsilon = 1e-4;
  Tensor advantages;  // [B], fp32. Required.
  Tensor status;
  bool keep_lone_rewards = false;  // A group of one has a mean of 0 and a deviation of 1.
};

// Multiplies a gradient in place, as when the loss's own gradient arrives later. If the factor is
// 1, the gradient is neither read nor written.
struct ScaleGradientArgs {
  static constexpr Operation kOperation = Operation::kScaleGradient;

  Tensor gradient;     // fp32, bf16 or fp16, and contiguous.
  ConstTensor factor;  // One element.
};

// The length of the index of a tree with this many tokens.
GRPOJIT_API int64_t tree_index_size(int64_t tokens);

// Checks a prefix tree, and derives from it what attention needs. One index serves every layer.
struct IndexTreeArgs {
  static constexpr Operation kOperation = Operation::kIndexTree;

  // [N], int32 or int64, for tokens in depth-first order. Token i sees token j when
  // j <= i < subtree_ends[j].
  ConstTensor subtree_ends;
  // [tree_index_size(N)], int32, contiguous and aligned to 16 bytes. Required. Only this release of
  // the library, on this device, can read it.
  Tensor tree_index;
  Tensor status;
};

// Attention over a prefix tree. The last axis of each tensor must be contiguous.
struct Attention {
  ConstTensor q;                  // [N, heads, D], fp32, bf16 or fp16.
  ConstTensor k;                  // [N, kv_heads, D], of the same dtype. kv_heads divides heads.
  ConstTensor v;                  // [N, kv_heads, Dv], of the same dtype.
  ConstTensor tree_index;         // From `index_tree`. That of a bad tree makes every output NaN.
  ConstTensor sinks;              // [heads], fp32. Optional: a score that has weight and no value.
  std::optional<double> scale;    // The default is 1 / sqrt(D).
  std::optional<int64_t> window;  // A token sees this many of its path, itself included.
  std::optional<double> softcap;  // A scaled score s becomes softcap * tanh(s / softcap).
  bool deterministic = false;     // Forbids sums whose order may vary from run to run.
};

struct TreeAttentionArgs {
  static constexpr Operation kOperation = Operation::kTreeAttention;

  Attention attention;
  Tensor output;       // [N, heads, Dv], of q's dtype. Required.
  Tensor log_sum_exp;  // [heads, N], fp32: of each token's scores and its sink. Required.
};

// `attention`, `output` and `log_sum_exp` must be those of the forward call.
struct TreeAttentionBackwardArgs {
  static constexpr Operation kOperation = Operation::kTreeAttentionBackward;

  Attention attention;
  ConstTensor output;
  ConstTensor log_sum_exp;
  ConstTensor grad_output;
  // Each has its input's shape and dtype. All are required, but for `grad_sinks`.
  Tensor grad_q;
  Tensor grad_k;
  Tensor grad_v;
  Tensor grad_sinks;
};

enum class DivergenceKind : int32_t {
  kForwardKl = 0,  // KL(teacher || student)
  kReverseKl = 1,  // KL(student || teacher)
  kJsd = 2,        // Each side's KL to a mixture of the two, weighted by its share of the mixture.
};

// docs/distillation.md has the details. The call's transform is the student's, except that its
// temperature applies to both sides. `token_ids` is optional here, and there is no support.
//
// Where the two sides are padded to different widths, `shard.vocab_size` gives the true size, even
// if `shard.ranks` is 0.
struct Distillation {
  DivergenceKind kind = DivergenceKind::kForwardKl;
  double jsd_beta = 0.5;  // The teacher's share of the mixture.
  double teacher_logit_scale = 1;
  std::optional<double> teacher_logit_softcap;
};

// Like the student's `Head`, with a hidden size and a dtype of its own. It gets no gradient.
struct TeacherHead {
  ConstTensor teacher_hidden;
  ConstTensor teacher_weight;
  ConstTensor teacher_bias;  // Optional.
};

// Each is [B, T] and fp32.
struct Divergences {
  Tensor divergence;
  Tensor entropy;   // The student's. It has no gradient.
  Tensor logprobs;  // The student's, of `token_ids`.
};

struct DivergenceArgs {
  static constexpr Operation kOperation = Operation::kDivergence;

  ConstTensor logits;
  ConstTensor teacher_logits;
  Tokens tokens;
  LogitTransform transform;
  Distillation distillation;
  Divergences outputs;
  Tensor status;
  VocabShard shard;
};

struct DivergenceBackwardArgs {
  static constexpr Operation kOperation = Operation::kDivergenceBackward;

  ConstTensor logits;
  ConstTensor teacher_logits;
  Tokens tokens;
  LogitTransform transform;
  Distillation distillation;
  ConstTensor grad_divergence;  // [B, T]. An absent upstream gradient is 0.
  ConstTensor grad_logprobs;
  Tensor grad_logits;  // Required. Pass `logits` itself to overwrite it.
  Tensor status;
  VocabShard shard;
};

struct LinearDivergenceArgs {
  static constexpr Operation kOperation = Operation::kLinearDivergence;

  Head head;
  TeacherHead teacher;
  Tokens tokens;
  LogitTransform transform;
  Distillation distillation;
  Divergences outputs;
  SavedState* saved = nullptr;  // Give one if a backward will follow.
  Tensor status;
  VocabShard shard;
};

// Its first five members must be those of the forward call.
struct LinearDivergenceBackwardArgs {
  static constexpr Operation kOperation = Operation::kLinearDivergenceBackward;

  Head head;
  TeacherHead teacher;
  Tokens tokens;
  LogitTransform transform;
  Distillation distillation;
  ConstTensor grad_divergence;
  ConstTensor grad_logprobs;
  HeadGradients gradients;
  SavedState* saved = nullptr;  // Without one, both sides' logits are computed again.
  Tensor status;
  VocabShard shard;
};

struct LinearDivergenceLossArgs {
  static constexpr Operation kOperation = Operation::kLinearDivergenceLoss;

  Head head;
  TeacherHead teacher;
  Tokens tokens;
  LogitTransform transform;
  Distillation distillation;
  Objective objective;        // Only its aggregation, its counts and `loss_scale` are read.
  ConstTensor token_weights;  // [B, T]. Optional; replaces the aggregation's weights.
  Tensor loss;
  Tensor mean_divergence;  // These two are over the call's live tokens.
  Tensor mean_entropy;
  Divergences outputs;
  HeadGradients gradients;
  Tensor status;
  VocabShard shard;
};

}  // namespace grpojit
