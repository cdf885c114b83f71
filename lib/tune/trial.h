// Checks and times kernels on a call's stand-in.
#pragma once

#include <chrono>

#include "lib/op/scratch.h"
#include "lib/tune/race.h"
#include "lib/tune/request.h"

namespace grpojit::tune {

using Clock = std::chrono::steady_clock;

// Whether the stand-in fits in the call's own workspace, or in what the memory limit leaves.
bool has_room(const Request& request, op::Scale scale);

struct Trial {
  // Makes one for the time of `use`, on a stream of its own. It first waits for the caller's.
  static absl::Status open(const Request& request, op::Scale scale, const op::KernelSet& best,
                           jit::KernelCache& cache, absl::FunctionRef<absl::Status(Trial&)> use);

  // Marks the candidates whose outputs, or the bytes around them, differ from those of `best`.
  absl::Status check(std::vector<Contest>& contests, Clock::time_point deadline);
  // Times the entrants until the race is finished. No run starts after the deadline.
  absl::Status run(Race& race, Clock::time_point deadline);
  // The mean time of `best` for each token, once the card is warm.
  absl::StatusOr<double> seconds_a_token();

  absl::StatusOr<cache::Key> digest(const op::KernelSet& kernels);
  absl::StatusOr<FamilySeconds> time(const op::KernelSet& kernels);

  op::StandIn& stand_in;
  op::Scratch& scratch;
  Buffer evictor;  // Reading it empties L2, and leaves nothing to be written back during a timing.
  const op::KernelSet& best;
  jit::Device& device;
  jit::Stream stream;
};

}  // namespace grpojit::tune
