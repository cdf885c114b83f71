// The steps that are the same on every route, and those of the operations on logits.
#pragma once

#include "lib/head/run/steps.h"

namespace grpojit::head {

// With `skip_by`, a token that has no upstream gradient counts as masked.
void launch_prepare_batch(op::Queue& queue, const Call& call, const abi::Batch& batch,
                          const abi::Upstream& skip_by);

void prepare_batch(Steps& steps);
// Takes a backward's upstream gradients as the coefficients. A forward that saves the hidden
// gradient takes 1.
void load_upstream(Steps& steps);
// Takes the chunk's statistics to its coefficients. A shard does so once, for all rows.
void apply_objective(Steps& steps);
// Narrows the rows to those that have a gradient, and moves the last ones into the holes.
void select_rows(Steps& steps);
void apply_objective_and_select(Steps& steps);

void sum_logits(Steps& steps);
void differentiate_logits(Steps& steps);
void logits_to_gradient(Steps& steps);  // Both, and the objective, in one read.

void widen_bias(Steps& steps);
void gather_hidden_states(Steps& steps);
void sum_bias_gradient(Steps& steps);
void write_bias_gradient(Steps& steps);
void clear_inactive_rows(Steps& steps);
void scale_saved_gradient(Steps& steps);

// These two come after the gradients, which bad data must spoil too.
void publish_loss(Steps& steps);
void spoil_gradients(Steps& steps);
void publish_work(Steps& steps);

}  // namespace grpojit::head
