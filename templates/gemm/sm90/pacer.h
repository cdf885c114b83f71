// Keeps the clusters of a persistent GEMM within a few k steps of each other. Left alone they drift
// apart, until each fetches from memory what another has had in L2; the card then spends power on
// that, and lowers its clock. It is only a hint, so no result depends on it.
//
// Every `pace` steps a cluster arrives at a meeting, and waits until all have arrived at the one
// before. "All" are the members: the clusters that had started by an early roll call, since another
// stream's kernel may keep the others out for long. The first cluster to run out of tiles ends the
// meetings. `Machine` is as in tile_scheduler.h.
#pragma once

#include "templates/gemm/args.h"

// The producer has few registers. The host's compiler does not know the pragma.
#ifdef __CUDA_ARCH__
#define GRPOJIT_KEEP_ROLLED _Pragma("unroll 1")
#else
#define GRPOJIT_KEEP_ROLLED
#endif

namespace grpojit::kernel {

// Used by one thread of each cluster. A `pace` of 0 turns it off.
template <typename Machine>
class Pacer {
 public:
  constexpr Pacer(Machine& machine, int pace)
      : ticket_(pace > 0 ? machine.increment(&machine.counters().started) : kNotMember),
        steps_to_meeting_(2 * pace) {}

  constexpr void step(Machine& machine, int pace) {
    if (ticket_ == kNotMember || --steps_to_meeting_ > 0) return;
    steps_to_meeting_ = pace;
    if (meetings_ == 0 && !call_roll(machine)) return;
    int* arrivals = machine.counters().arrivals;
    machine.add(&arrivals[meetings_ % 2], 1);
    ++meetings_;
    GRPOJIT_KEEP_ROLLED
    for (int polls = 0; patient_;) {
      const int arrived = machine.load(&arrivals[meetings_ % 2]);
      if (arrived >= meetings_ / 2 * members_) break;
      patient_ = ++polls < kMostPolls;
    }
  }

  constexpr void finish(Machine& machine) const {
    if (ticket_ == kNotMember) return;
    for (int& arrivals : machine.counters().arrivals) machine.set_bits(&arrivals, kEveryone);
  }

 private:
  static constexpr int kNotMember = -1;
  static constexpr int kEveryone = 1 << 30;
  // A member may yet be held up, by a debugger for one, so a long wait is the last.
  static constexpr int kMostPolls = 512;

  // The first to call it fixes the number of members for all.
  constexpr bool call_roll(Machine& machine) {
    const int started = machine.load(&machine.counters().started);
    const int earlier = machine.set_if_zero(&machine.counters().members, started);
    members_ = earlier != 0 ? earlier : started;
    if (ticket_ >= members_) ticket_ = kNotMember;
    return ticket_ != kNotMember;
  }

  int ticket_;  // How many clusters started before this one.
  int steps_to_meeting_;
  int members_ = 0;
  int meetings_ = 0;
  bool patient_ = true;
};

}  // namespace grpojit::kernel
