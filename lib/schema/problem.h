// What gets compiled in. Token counts, strides, float settings and the dtypes of per-token
// tensors are launch arguments, so a new length or a schedule never compiles.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "grpojit/objective.h"
#include "lib/schema/names.h"

namespace grpojit {

enum class Op : int32_t {
  kLogprobs,
  kLogprobsBackward,
  kGrpoLoss,
  kLinearLogprobs,
  kLinearLogprobsBackward,
  kLinearGrpoLoss,
  kGroupAdvantages,
  kScaleGradient,
};

Names names_of(Op /*type*/);

// One surrogate's header in templates/objective.
struct SurrogateInfo {
  std::string_view name;
  std::string_view type;
  bool needs_sequence = false;
};

struct LossTypeInfo {
  const SurrogateInfo* surrogate;
  Aggregation aggregation;
  bool entropy_by_token_mean = false;
};

const LossTypeInfo& info_of(LossType type);

struct ObjectiveForm {
  const SurrogateInfo* surrogate = nullptr;  // Null for the user's own.
  std::string user_source;
  std::vector<std::string> user_parameters;
  bool needs_sequence = false;
  ImportanceSamplingLevel level = ImportanceSamplingLevel::kToken;
  bool kl = false;  // Whether there are reference log-probs, since beta may follow a schedule.
  KlEstimator kl_estimator = KlEstimator::kK3;
  bool kl_bias_correction = false;
  bool off_policy_mask = false;
  bool entropy_quantile = false;

  // Whether a token's gradient is known as soon as its own row is summed.
  bool is_token_local() const { return !needs_sequence && !entropy_quantile; }

  bool operator==(const ObjectiveForm&) const = default;
};

// Whether `word` stands in `source` as a whole identifier, outside comments.
bool mentions(std::string_view source, std::string_view word);

// Also checks the settings, and that they fit together.
absl::StatusOr<ObjectiveForm> form_of(const Objective& objective, bool has_ref_logprobs);

struct Problem {
  Op op = Op::kGrpoLoss;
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

  // The others are one kernel each, and need no workspace.
  bool has_tokens() const { return op != Op::kGroupAdvantages && op != Op::kScaleGradient; }
  bool is_linear() const {
    return op == Op::kLinearLogprobs || op == Op::kLinearLogprobsBackward ||
           op == Op::kLinearGrpoLoss;
  }
  bool is_loss() const { return op == Op::kGrpoLoss || op == Op::kLinearGrpoLoss; }
  bool is_backward() const {
    return op == Op::kLogprobsBackward || op == Op::kLinearLogprobsBackward;
  }
  bool has_gradient() const { return grad_input || grad_weight || grad_bias; }
  // Whether one kernel can take a row of logits all the way to its gradient.
  bool is_one_pass() const {
    return has_gradient() && !saved && !sharded && objective.is_token_local();
  }

  std::string text() const;

  bool operator==(const Problem&) const = default;

  template <typename State>
  friend State AbslHashValue(State state, const Problem& problem) {  // NOLINT: Abseil's name.
    const ObjectiveForm& form = problem.objective;
    return State::combine(std::move(state), problem.op, problem.vocab, problem.hidden,
                          problem.dtype, form.surrogate, form.level, form.user_source);
  }
};

}  // namespace grpojit
