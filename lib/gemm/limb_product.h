// An fp32 GEMM on the tensor cores. Each operand is the sum of a high and a low bf16 limb, and
// low * high + high * low + high * high is one bf16 GEMM of three times the depth.
#pragma once

#include "lib/jit/device.h"
#include "lib/op/kernel_set.h"

namespace grpojit::gemm {

// With less room than this the tiles are so small that a plain fp32 GEMM is as fast.
inline constexpr size_t kLeastLimbBytes = size_t{16} << 20;

// The operand, if any, whose numbers are all bf16 ones. It has no low limb.
enum class ExactOperand : uint8_t { kNeither, kA, kB };

// Splitting is a pass over the operands, which a GEMM with a thinner side does not repay.
inline constexpr int64_t kThinnestSide = 256;

extern const op::FamilyInfo kLimbsFamily;

bool repays_splitting(const jit::Product& product);

// The room beyond which a GEMM with these three sides, in any order, gets no faster.
size_t useful_limb_bytes(int64_t x, int64_t y, int64_t z);

// `product` is all fp32. Its tiles are as large as `room` can hold the limbs of.
absl::Status multiply_by_limbs(const jit::Product& product, ExactOperand exact, Buffer room,
                               const op::LoadedFamily& splitter, jit::Device& device,
                               jit::Stream stream);

}  // namespace grpojit::gemm
