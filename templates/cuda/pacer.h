// Keeps the clusters of a persistent GEMM within a few steps of each other. Left alone they
// drift apart, until each fetches from memory what another has had in L2; the card then spends
// power on that, and lowers its clock. It is only a hint, so no result depends on it.
#pragma once

#include "templates/abi/product.h"
#include "templates/common/portability.h"

namespace grpojit::kernel {

// Used by one thread of each cluster.
class Pacer {
 public:
  // Every cluster takes at least `common_steps` steps.
  Pacer(const ProductArgs& args, int clusters, i64 common_steps, bool takes_part)
      : clusters_(clusters),
        meetings_(takes_part && args.pace > 0 ? static_cast<int>(common_steps / args.pace) : 0),
        steps_to_meeting_(args.pace) {}

  // A cluster reports that it has reached a meeting, and waits for all to reach the one before.
  GRPOJIT_INLINE void step(const ProductArgs& args) {
    if (meeting_ == meetings_ || --steps_to_meeting_ > 0) return;
    steps_to_meeting_ = args.pace;
    volatile int* arrivals = args.pace_counters->arrivals;
    atomicAdd(&args.pace_counters->arrivals[meeting_ % 2], 1);
    ++meeting_;
    int polls = 0;
    while (patient_ && arrivals[meeting_ % 2] < meeting_ / 2 * clusters_)
      patient_ = ++polls < kMostPolls;
  }

  GRPOJIT_INLINE void finish(const ProductArgs& args) const {
    if (meetings_ == 0) return;
    __threadfence();
    if (atomicAdd(&args.pace_counters->finished, 1) == clusters_ - 1) *args.pace_counters = {};
  }

 private:
  // Another kernel may keep some clusters from starting, so a long wait is the last.
  static constexpr int kMostPolls = 512;

  int clusters_;
  int meetings_;
  int steps_to_meeting_;
  int meeting_ = 0;
  bool patient_ = true;
};

}  // namespace grpojit::kernel
