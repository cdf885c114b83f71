// Finds the fastest config of each family. They take turns, one of each family in every timed call.
// Calls may differ in their lengths and masks, so every lead is weighed against the timings'
// spread.
#pragma once

#include <random>
#include <vector>

#include "lib/op/kernel_set.h"

namespace grpojit::tune {

using FamilySeconds = std::map<op::Family, double>;
double total_of(const FamilySeconds& seconds);

struct Candidate {
  op::LoadedFamily loaded;
  bool wrong = false;  // It failed, or its results are not the default's. It never runs again.
  double seconds = 0;  // The mean of its timings; 0 until there are enough.
  std::vector<double> timings;
};

// A family's candidates, with its default first.
struct Contest {
  op::Family family;
  std::vector<Candidate> candidates;
  double least_gain = 0;    // The seconds by which another must beat the default.
  bool conclusive = false;  // More timings would show no gain that counts.

  bool decided() const { return candidates.front().seconds > 0; }
  // The default, unless another is clearly faster.
  const Candidate& winner() const;
};

class Race {
 public:
  explicit Race(std::vector<Contest> contests);

  // `kernels`, with the candidates that the next call should time.
  op::KernelSet with_entrants(op::KernelSet kernels) const;
  // What that call took.
  void report(const FamilySeconds& seconds);

  bool finished() const;
  const std::vector<Contest>& contests() const { return contests_; }

 private:
  struct Progress {
    std::vector<size_t> running;  // The candidates that are left, in this round's order.
    size_t turn = 0;
    size_t rounds = 0;
    bool finished = false;
  };

  void end_round(Progress& progress, Contest& contest);

  std::vector<Contest> contests_;
  std::vector<Progress> progress_;
  std::vector<double> totals_;
  std::minstd_rand random_{1};  // NOLINT(cert-msc*): the order need only be irregular.
};

}  // namespace grpojit::tune
