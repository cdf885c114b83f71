// The fused and lean routes. Their kernels read row counts on the device, so the host never waits.
#pragma once

#include "lib/head/run/steps.h"

namespace grpojit::head::wgmma {

// From the hidden states to the rows' statistics. It stores as many scores as it has columns for.
void forward(Steps& steps);
// The same, where the scores have a row for every token and not only for this chunk's.
void forward_keeping(Steps& steps);
// Packs the active rows to the front, and makes each, times its row scale, the gradient of its
// logits. It also gathers their scaled hidden states.
void pack_gradient(Steps& steps);
// The lean backward takes the first for each set of rows, and the second for each slab.
void describe_rows(Steps& steps);
void recompute_gradient(Steps& steps);
void hidden_product(Steps& steps);
void weight_product(Steps& steps);

// The parts of those that the sampler and the staircase share.
abi::ScoreRowArgs row_args(const Steps& steps);
abi::ProductArgs product_args(Steps& steps, const abi::RowList& rows, const jit::Matrix& a,
                              const jit::Matrix& b);
abi::SplitRoom split_room(const Steps& steps);
// Where and when the weight gradient's GEMM writes.
void aim_weight_product(const Steps& steps, abi::ProductArgs& args);
// The result has at most `m` rows, and `n` columns.
void launch(Steps& steps, const op::Kernel<abi::ProductArgs>& kernel, int m, int n,
            abi::ProductArgs& args);

// Whether TMA or vector stores can write it.
inline bool holds_whole_packs(const abi::Field& field, abi::Element element) {
  return field.data != nullptr && field.element == element &&
         (reinterpret_cast<intptr_t>(field.data) | field.position_stride) % abi::kPackBytes == 0;
}

}  // namespace grpojit::head::wgmma
