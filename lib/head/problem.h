// What gets compiled in. Token counts, strides, float settings and the dtypes of per-token
// tensors are launch arguments, so a new length or a schedule never compiles.
#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "lib/op/family.h"
#include "lib/schema/objective_form.h"

namespace grpojit::head {

struct Problem;
struct Shape;
struct Schedule;
class StepList;

// How the operations on a head differ from each other.
struct OperationKind {
  enum class Rows : uint8_t { kLogits, kHidden };
  enum class Task : uint8_t { kForward, kBackward, kLoss, kSample };

  const char* name;
  Rows rows;  // What it reads for each token.
  Task task;
  // The families that a call may launch.
  std::vector<op::Family> (*families)(const Problem& problem, const Target& target, Route route);
  void (*list_steps)(StepList& list);
  // Workspace that only this operation knows the use of.
  int64_t (*own_bytes)(const Problem& problem, const Shape& shape,
                       const Schedule& schedule) = nullptr;
};

extern const OperationKind kLogprobsKind, kLogprobsBackwardKind, kGrpoLossKind, kLinearLogprobsKind,
    kLinearLogprobsBackwardKind, kLinearGrpoLossKind;

// Which of the extra statistics are wanted.
struct Extras {
  bool log_sum_sq_probs = false;
  bool mean_logits = false;
  bool is_top1 = false;

  bool any() const { return log_sum_sq_probs || mean_logits || is_top1; }
  bool operator==(const Extras&) const = default;
};

struct Problem {
  const OperationKind* kind = &kLogprobsKind;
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

  bool is_linear() const { return kind->rows == OperationKind::Rows::kHidden; }
  bool is_loss() const { return kind->task == OperationKind::Task::kLoss; }
  bool is_backward() const { return kind->task == OperationKind::Task::kBackward; }
  bool is_sampler() const { return kind->task == OperationKind::Task::kSample; }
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
  operator op::Problem() const;

  bool operator==(const Problem&) const = default;
};

}  // namespace grpojit::head
