// A training loop makes the same few calls in every step. Each thread remembers their plans, and
// finds them with no lock.
#pragma once

#include "lib/tune/tuner.h"

namespace grpojit {

// All that decides how a call runs, apart from the call itself.
struct Circumstances {
  uint64_t owner = 0;  // The serial number of an engine, or of a plan that smaller calls follow.
  const jit::Device* device = nullptr;
  op::Constraints constraints;
  Autotune autotune = Autotune::kOn;
  jit::Partition partition;

  bool operator==(const Circumstances&) const = default;
};

// Unlike an address, it is never given out again.
inline uint64_t next_serial() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

struct ReadyPlan {
  std::shared_ptr<const op::Plan> plan;  // Shared, since an all_reduce may make calls of its own.
  const SharedKernels* kernels = nullptr;
  bool is_tuning = false;  // If so, the call takes a turn in a race.
};

class RecentPlans {
 public:
  static RecentPlans& of_this_thread() {
    thread_local RecentPlans plans;
    return plans;
  }

  const ReadyPlan* find(const Circumstances& circumstances, const op::Call& call) const {
    for (const auto& [then, ready] : entries_) {
      if (then == circumstances && call.is_like(*ready.plan)) return &ready;
    }
    return nullptr;
  }
  void add(const Circumstances& circumstances, const ReadyPlan& ready) {
    entries_[oldest_++ % entries_.size()] = {circumstances, ready};
  }

 private:
  std::array<std::pair<Circumstances, ReadyPlan>, 8> entries_;
  size_t oldest_ = 0;
};

}  // namespace grpojit
