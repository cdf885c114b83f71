// Finds the fastest config of each family. It knows nothing of operations: it is given a trial.
#pragma once

#include <chrono>
#include <vector>

#include "cache/key.h"
#include "lib/kernels/kernel_set.h"

namespace grpojit::tune {

using FamilySeconds = std::array<double, kernels::kFamilyCount>;

// One call on scratch memory, which can be run again with other kernels.
class Trial {
 public:
  virtual ~Trial() = default;
  // Runs it with NaN in its outputs, and digests them and their guard bands.
  virtual absl::StatusOr<cache::Key> check(const kernels::KernelSet& kernels) = 0;
  // Runs it with L2 cold, and gives the seconds that each family took.
  virtual absl::StatusOr<FamilySeconds> time(const kernels::KernelSet& kernels) = 0;
};

struct Candidate {
  kernels::LoadedFamily loaded;
  bool wrong = false;  // It failed, or its results are not the default's.
  double seconds = 0;  // 0 if it was not timed.
};

// A family's candidates, with its default first.
struct Contest {
  kernels::Family family;
  std::vector<Candidate> candidates;
  double least_gain = 0;  // The seconds by which another must beat the default.

  bool decided() const { return candidates.front().seconds > 0; }
  // The default, unless another is clearly faster.
  const Candidate& winner() const;
};

// The `least_gain` of a call that takes this long.
double least_gain_in(double call_seconds);

// Marks it wrong unless the trial gives `expected` with it in its family's place.
void check_candidate(Trial& trial, kernels::KernelSet kernels, const cache::Key& expected,
                     kernels::Family family, Candidate& candidate);

// The median time of the whole trial, once the card is warm.
absl::StatusOr<double> settled_seconds(Trial& trial, const kernels::KernelSet& kernels);

// Checks and times the candidates. `defaults` holds every family that the trial launches. No run
// starts after the deadline; a contest that has too few timings by then stays undecided.
absl::Status search(Trial& trial, const kernels::KernelSet& defaults,
                    std::vector<Contest>& contests, std::chrono::steady_clock::time_point deadline);

}  // namespace grpojit::tune
