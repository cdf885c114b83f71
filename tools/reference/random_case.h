// Seeded cases with a peaked policy, since flat logits hide errors.
#pragma once

#include "tools/case/case_file.h"

namespace grpojit::reference {

struct CaseShape {
  int64_t sequences = 3;
  int64_t positions = 7;
  int64_t hidden = 0;  // 0 for a case of logits.
  int64_t vocab = 53;
  DType dtype = DType::kFloat32;
  bool bias = false;
  bool packed = false;  // With sequences of 0 to `positions` tokens.
  double masked = 0.25;
  double zero_advantages = 0.25;  // Above 0, advantages are per token.
  LogitTransform transform;
};

// With the default objective, and old and reference log-probs.
tools::Case random_case(const CaseShape& shape, unsigned seed);

// Draws old and reference log-probs near the true ones. Call it after changing the model's inputs.
// The ratios keep clear of the usual clip bounds, where rounding would decide the gradient.
void draw_rollout_logprobs(tools::Case& source, unsigned seed);

// Raises each token's own logit until 1 - p runs from about 1e-2 to below 1e-13 over the batch. The
// first ids move to the two ends of the vocabulary. The upstream gradients that it adds grow as
// 1/(1 - p), so that every row counts alike in a gradient's norm.
void make_confident(tools::Case& source);

// Adds an input of one value for each token, uniform in [low, high).
void add_per_token(tools::Case& source, const std::string& name, double low, double high,
                   unsigned seed);

// Adds `name`_ids, with lists of up to `width` ids that have padding and repeats among them. A flat
// one also gets `name`_offsets, and ends in some ids that belong to no token.
void add_id_lists(tools::Case& source, const std::string& name, int64_t width, bool flat,
                  unsigned seed);

// Marks the padded support of every `step`-th token as cut.
void cut_supports(tools::Case& source, int64_t step);

// Adds grad_score_logprobs, uniform in [-1, 1).
void add_score_upstream(tools::Case& source, unsigned seed);

}  // namespace grpojit::reference
