// The portable routes: cuBLASLt or the CPU's BLAS writes fp32 logits, and row kernels do the rest.
#pragma once

#include "lib/head/run/steps.h"

namespace grpojit::head::library {

// From the hidden states to the rows' statistics.
void forward(Steps& steps);
// These make each row of logits, times its row scale, their gradient.
void differentiate(Steps& steps);
void forward_to_gradient(Steps& steps);
void recompute_gradient(Steps& steps);
// Packs the active rows to the front, and gathers their scaled hidden states.
void pack_gradient(Steps& steps);
void hidden_product(Steps& steps);
void weight_product(Steps& steps);

// The parts of those that the sampler and the staircase share.
void logits_product(Steps& steps);
// `hidden_states` names the operand that holds them unscaled, and so is exact if they are bf16.
void multiply(Steps& steps, jit::Product product,
              gemm::ExactOperand hidden_states = gemm::ExactOperand::kNeither);
void scatter_hidden_sums(Steps& steps, const abi::RowList& rows, const float* scales);
// Calls `write(out, the GEMM's scalars)`, and rounds the sums after the last turn.
void write_weight_gradient(Steps& steps,
                           absl::FunctionRef<void(const abi::Field&, const float*)> write);

}  // namespace grpojit::head::library
