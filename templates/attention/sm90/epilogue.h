// From registers to global memory.
#pragma once

#include "templates/attention/sm90/softmax.h"

namespace grpojit::kernel {

// Stores a warp's 16 rows from `token`, each times its factor, at the columns from `column`.
template <int kColumns>
GRPOJIT_INLINE void store_rows(const HeadRows& rows, int tokens, int token, int head, int column,
                               Sums<kColumns>& sums, const float (&factors)[2]) {
  const int lane = lane_index();
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int own_token = token + sums.row_offset(lane, r);
    char* row = rows.at(own_token, head) + column * 2 + lane % 4 * 16;
#pragma unroll
    for (int i = 0; i < sums.kPerRow; i += 8) {
      u32 words[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        words[j] = round_pair(sums.at(r, i + 2 * j) * factors[r],
                              sums.at(r, i + 2 * j + 1) * factors[r], spec::Input{});
      }
      // A row's four lanes transpose their words, so that each has 16 bytes in one run.
#pragma unroll
      for (int bit = 1; bit <= 2; bit *= 2) {
#pragma unroll
        for (int low = 0; low < 4; ++low) {
          if (low & bit) continue;
          const bool upper = (lane & bit) != 0;
          const u32 got = __shfl_xor_sync(kAllLanes, upper ? words[low] : words[low + bit], bit);
          words[low] = upper ? got : words[low];
          words[low + bit] = upper ? words[low + bit] : got;
        }
      }
      if (own_token < tokens)
        *reinterpret_cast<uint4*>(row + i * 8) = {words[0], words[1], words[2], words[3]};
    }
  }
}

GRPOJIT_INLINE void store_output(const AttentionArgs& call, int token, int head,
                                 const RunningSoftmax& softmax, Sums<kValueSize>& output) {
  const float sink = call.sinks != nullptr ? call.sinks[head] * kLog2OfE : -infinity();
  float factors[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float top = at_least(softmax.top[r], sink);
    const float shrink = fast_exp2(softmax.top[r] - top);
    const float sum = fma(warp_sum<4>(softmax.sum[r]), shrink, fast_exp2(sink - top));
    factors[r] = __fdividef(shrink, sum);
    const int own_token = token + output.row_offset(lane_index(), r);
    if (lane_index() % 4 == 0 && own_token < call.tokens)
      call.log_sum_exp.at(own_token, head) = (top + __log2f(sum)) * kLn2;
  }
  store_rows(call.output, call.tokens, token, head, 0, output, factors);
}

// Sums in fp32 keep the order of the registers. A warp's are this many runs of 16 bytes a lane.
template <int kColumns>
inline constexpr int kWarpRuns = kColumns / 8 * kWarpSize;

// Visits each of the thread's runs, with its four registers.
template <int kColumns, typename Run, typename Visit>
GRPOJIT_INLINE void for_each_run(Sums<kColumns>& sums, Run* warp_runs, Visit visit) {
#pragma unroll
  for (int i = 0; i < kColumns / 8; ++i)
    visit(warp_runs[i * kWarpSize + lane_index()], sums.values + 4 * i);
}

template <int kColumns>
GRPOJIT_INLINE void store_runs(Sums<kColumns>& sums, float4* warp_runs) {
  for_each_run(sums, warp_runs, [](float4& run, float* x) { run = {x[0], x[1], x[2], x[3]}; });
}

template <int kColumns>
GRPOJIT_INLINE void add_runs(Sums<kColumns>& sums, const float4* warp_runs) {
  for_each_run(sums, warp_runs, [](float4 run, float* x) {
    x[0] += run.x;
    x[1] += run.y;
    x[2] += run.z;
    x[3] += run.w;
  });
}

// A warp's part of a slot: the keys' columns, and then the values'.
GRPOJIT_INLINE float4* slot_runs(const HopperAttentionArgs& args, int slot, int warp) {
  return reinterpret_cast<float4*>(args.slot_sums) +
         (i64{slot} * kAttentionWarps + warp) * kWarpRuns<kHeadSize + kValueSize>;
}

// A warp's part of a tile of the queries' gradient. Each warpgroup has half of the columns.
GRPOJIT_INLINE float4* query_runs(const HopperAttentionArgs& args, int tile_number, int warp) {
  return reinterpret_cast<float4*>(args.query_sums) +
         (i64{tile_number} * kAttentionWarps + warp) * kWarpRuns<kHeadSize / 2>;
}

// The results of a bad tree. The whole grid calls these.
template <typename Visit>
GRPOJIT_INLINE void for_each_row(int tokens, int heads, Visit visit) {
  for (i64 row = i64{blockIdx.x} * blockDim.x + threadIdx.x; row < i64{tokens} * heads;
       row += i64{gridDim.x} * blockDim.x)
    visit(static_cast<int>(row / heads), static_cast<int>(row % heads));
}

GRPOJIT_INLINE void fill_with_nan(const HeadRows& rows, int tokens, int heads, int size) {
  for_each_row(tokens, heads, [&](int token, int head) {
#pragma unroll 1
    for (int i = 0; i < size / 8; ++i)
      reinterpret_cast<uint4*>(rows.at(token, head))[i] = {~0U, ~0U, ~0U, ~0U};
  });
}

}  // namespace grpojit::kernel
