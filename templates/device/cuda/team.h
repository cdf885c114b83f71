#pragma once

#include "templates/device/portability.h"

// Defines the kernel `name`, whose body sees `args` and `team`.
#define GRPOJIT_KERNEL(name, Args)                                               \
  GRPOJIT_INLINE void name##_body(const Args& args, Team team);                  \
  extern "C" __global__ void __launch_bounds__(spec::kThreads, spec::kMinBlocks) \
      name(const __grid_constant__ Args args) {                                  \
    follow_previous_kernel();                                                    \
    name##_body(args, Team{});                                                   \
  }                                                                              \
  GRPOJIT_INLINE void name##_body(const Args& args, [[maybe_unused]] Team team)

#define GRPOJIT_TEAM_SHARED __shared__

namespace grpojit::kernel {

inline constexpr int kWarpSize = 32;
inline constexpr u32 kAllLanes = 0xffffffffU;

// From sm_90 on, a kernel is launched while the one before it still runs, which hides the gap
// between them. This waits for that one's results, then lets the next be launched.
GRPOJIT_INLINE void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

GRPOJIT_INLINE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

GRPOJIT_INLINE int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
GRPOJIT_INLINE int warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }

// Over groups of kLanes lanes. Every lane gets the same bits.
template <int kLanes = kWarpSize, typename T, typename Combine>
GRPOJIT_INLINE T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

template <int kLanes = kWarpSize, typename T>
GRPOJIT_INLINE T warp_sum(T value) {
  return warp_reduce<kLanes>(value, [](T a, T b) { return a + b; });
}

template <int kLanes = kWarpSize>
GRPOJIT_INLINE float warp_max(float value) {
  return warp_reduce<kLanes>(value, [](float a, float b) { return at_least(a, b); });
}

// Reduces kCount values over each group of kCount lanes, whose lane i gets the result of value i.
// At each step a lane hands over half of its values, so all take fewer shuffles than three would
// alone.
template <int kCount, typename Combine>
GRPOJIT_INLINE float reduce_scatter(float (&values)[kCount], Combine combine) {
#pragma unroll
  for (int half = kCount / 2; half > 0; half /= 2) {
    const bool upper = (lane_index() & half) != 0;
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const float kept = upper ? values[half + i] : values[i];
      values[i] =
          combine(kept, __shfl_xor_sync(kAllLanes, upper ? values[i] : values[half + i], half));
    }
  }
  return values[0];
}

// The collectives must be called by the whole team, and combine in a fixed order.
struct Team {
  static constexpr int kSize = spec::kThreads;
  static constexpr int kWarps = kSize / kWarpSize;

  int block() const { return static_cast<int>(blockIdx.x); }
  int rank() const { return static_cast<int>(threadIdx.x); }
  void sync() const { __syncthreads(); }

  template <typename T, typename Combine>
  T reduce(T value, Combine combine) const {
    // It names T so that only the kernels that reduce are held to it.
    static_assert(sizeof(T) > 0 && (kWarps & (kWarps - 1)) == 0);
    __shared__ T by_warp[kWarps];
    __syncwarp();
    value = warp_reduce(value, combine);
    if (lane_index() == 0) by_warp[warp_index()] = value;
    sync();
    value = warp_reduce<kWarps>(by_warp[lane_index() % kWarps], combine);
    sync();
    return value;
  }

  template <typename T>
  GRPOJIT_OUTLINE T sum(T value) const {
    return reduce(value, [](T a, T b) { return a + b; });
  }

  template <typename T>
  GRPOJIT_OUTLINE T minimum(T value) const {
    return reduce(value, [](T a, T b) { return smaller(a, b); });
  }

  int exclusive_sum(int value, int& total) const {
    __shared__ int by_warp[kWarps];
    int inclusive = value;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int below = __shfl_up_sync(kAllLanes, inclusive, distance);
      if (lane_index() >= distance) inclusive += below;
    }
    if (lane_index() == kWarpSize - 1) by_warp[warp_index()] = inclusive;
    sync();
    const int of_warp = lane_index() < kWarps ? by_warp[lane_index()] : 0;
    total = __reduce_add_sync(kAllLanes, of_warp);
    const int before = __reduce_add_sync(kAllLanes, lane_index() < warp_index() ? of_warp : 0);
    sync();
    return before + inclusive - value;
  }
};

}  // namespace grpojit::kernel
