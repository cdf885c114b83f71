// An fp32 GEMM on the tensor cores. Each operand is the sum of a high and a low bf16 term, and
// low * high + high * low + high * high is one bf16 GEMM of three times the depth.
#pragma once

#include "lib/jit/device.h"
#include "lib/kernels/kernel_set.h"

namespace grpojit::head {

// With less room than this the tiles are so small that a plain fp32 GEMM is as fast.
inline constexpr size_t kLeastTermBytes = size_t{16} << 20;

// The operand, if any, whose numbers are all bf16 ones. It has no low term.
enum class ExactOperand : uint8_t { kNeither, kA, kB };

// Whether the GEMMs of this head can gain from terms, given enough rows.
bool may_multiply_by_terms(const Problem& problem, const Target& target);

// Splitting is a pass over the operands, which a thin GEMM does not repay.
bool repays_splitting(const jit::Product& product);

// The room beyond which the GEMMs of `rows` rows of this head get no faster; 0 if they are thin.
size_t useful_term_bytes(const Problem& problem, int rows);

// `product` is all fp32. Its tiles are as large as `room` can hold the terms of.
absl::Status multiply_by_terms(const jit::Product& product, ExactOperand exact, Buffer room,
                               const kernels::LoadedFamily& splitter, jit::Device& device,
                               jit::Stream stream);

}  // namespace grpojit::head
