// A case: one call's inputs and settings, and perhaps its right answers.
#pragma once

#include "grpojit/objective.h"
#include "lib/schema/tensors.h"
#include "tools/case/safetensors.h"

namespace grpojit::tools {

inline constexpr size_t kMaxCaseBytes = size_t{16} << 30;

struct Case {
  Arrays inputs;
  Arrays expected;
  Objective objective;
  LogitTransform transform;
  double gradient_tolerance = 0;  // No file holds it. Above 0, the case has `gradient_work`.
  bool extra_statistics = false;  // Whether its log-probs come with log_sum_sq_probs and the rest.

  // Whether it has a tensor that only the losses take or give.
  bool is_loss() const;
  bool has_upstream() const {
    return inputs.contains("grad_logprobs") || inputs.contains("grad_entropy") ||
           inputs.contains("grad_score_logprobs");
  }
  bool is_linear() const { return !inputs.contains("logits"); }
  // The logits or the hidden states.
  const Array& rows() const { return inputs.at(is_linear() ? "hidden" : "logits"); }
  // Whether the case has what this output needs: the input that it is shaped like, or for a metric
  // the setting or tensor that it is about.
  bool has_output(const TensorInfo& output) const;
  absl::Status set(std::string_view option, std::string_view value);
};

// `file_bytes` is as for `decode_safetensors`.
absl::StatusOr<Case> decode_case(std::string_view bytes, std::optional<size_t> file_bytes = {});
absl::StatusOr<Case> read_case(const std::string& path);

}  // namespace grpojit::tools
