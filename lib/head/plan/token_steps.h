// The steps of the log-probs, their backward and the loss.
#pragma once

#include "lib/head/plan/step_list.h"

namespace grpojit::head {

void list_token_steps(StepList& list);

// The parts of that which the lean routes share.

// What a forward leaves for its backward.
struct Scores {
  int scores = op::kNoValue;
  int best_others = op::kNoValue;
};

// Every row's statistics and coefficients. The fused GEMM stores as many columns as `kept` has.
void list_forward(StepList& list, Scores kept);

// Takes chunks of rows through all the GEMMs that `problem` wants.
void list_chunks(StepList& list, const Problem& problem, const Schedule& schedule,
                 const ChunkLayout& layout);

// The current slab's gradient GEMMs, from `scores`.
void list_hidden_product(StepList& list, int scores, op::Use sums, int split_sums = op::kNoValue,
                         int split_arrivals = op::kNoValue);
void list_weight_product(StepList& list, int scores, int scaled_inputs, int sums, int gradient);

}  // namespace grpojit::head
