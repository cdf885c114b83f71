// What gets compiled in. Token counts, strides, float settings and the dtypes of per-token
// tensors are launch arguments, so a new length or a schedule never compiles.
#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "lib/schema/objective_form.h"

namespace grpojit {

// What the planner and the kernel families need to know of an operation. Its descriptor in lib/ops
// holds it.
struct OperationKind {
  enum class Rows : uint8_t { kNone, kLogits, kHidden };
  enum class Task : uint8_t { kForward, kBackward, kLoss, kSample };

  Operation id{};
  const char* name = "";
  Rows rows = Rows::kNone;  // What it reads for each token.
  Task task = Task::kForward;
};

// For the kernel families that belong to no operation.
inline constexpr OperationKind kNoOperation;

// Which of the extra statistics are wanted.
struct Extras {
  bool log_sum_sq_probs = false;
  bool mean_logits = false;
  bool is_top1 = false;

  bool any() const { return log_sum_sq_probs || mean_logits || is_top1; }
  bool operator==(const Extras&) const = default;
};

struct Problem {
  const OperationKind* op = &kNoOperation;
  int32_t vocab = 0;
  int32_t hidden = 0;
  DType dtype = DType::kFloat32;
  // Rows of the logits and their gradient, or of the weight, start and end on multiples of 16
  // bytes.
  bool aligned = true;
  bool softcap = false;
  bool bias = false;
  bool grad_input = false;
  bool grad_weight = false;
  bool grad_weight_fp32 = false;
  bool grad_bias = false;
  bool saved = false;
  ObjectiveForm objective;
  bool sharded = false;  // `vocab` is then the shard's, less its padding.
  bool sums_grad_hidden = false;
  // In place of the scores, the forward saves the hidden gradient for an upstream gradient of 1.
  bool saves_hidden_gradient = false;
  bool has_tolerance = false;  // Whether `gradient_tolerance` is above 0.
  Extras extras;
  bool scored = false;  // Score ids have their log-probs wanted, or a gradient.
  bool support = false;
  // Only under a support: whether the whole vocabulary's entropy is needed, and has a gradient.
  bool vocabulary_entropy = false;
  bool vocabulary_entropy_gradient = false;

  // An operation without tokens is one kernel, and needs no workspace.
  bool has_tokens() const { return op->rows != OperationKind::Rows::kNone; }
  bool is_linear() const { return op->rows == OperationKind::Rows::kHidden; }
  bool is_loss() const { return op->task == OperationKind::Task::kLoss; }
  bool is_backward() const { return op->task == OperationKind::Task::kBackward; }
  bool is_sampler() const { return op->task == OperationKind::Task::kSample; }
  bool has_gradient() const { return grad_input || grad_weight || grad_bias; }
  bool saves_scores() const { return saved && !saves_hidden_gradient; }
  bool has_entries() const { return support || scored; }
  bool may_have_sparse_rows() const {
    return is_linear() && support && !vocabulary_entropy_gradient;
  }
  // Whether every row has a result that depends on all of its logits.
  bool needs_dense_statistics() const { return !support || vocabulary_entropy || extras.any(); }
  // Whether one kernel can take a row of logits all the way to its gradient.
  bool is_one_pass() const {
    return has_gradient() && !saved && !sharded && !has_entries() && objective.is_token_local();
  }

  Problem without_gradients() const {
    Problem forward = *this;
    forward.grad_input = forward.grad_weight = forward.grad_bias = false;
    return forward;
  }

  std::string text() const;

  bool operator==(const Problem&) const = default;

  template <typename State>
  friend State AbslHashValue(State state, const Problem& problem) {  // NOLINT: Abseil's name.
    const ObjectiveForm& form = problem.objective;
    return State::combine(std::move(state), problem.op, problem.vocab, problem.hidden,
                          problem.dtype, form.level, form.user_source);
  }
};

}  // namespace grpojit
