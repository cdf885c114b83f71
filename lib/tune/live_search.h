// Finds the fastest configs from the timings of an application's own calls. Those differ in their
// lengths and masks, so it weighs every difference against the spread of the timings.
#pragma once

#include <random>
#include <vector>

#include "lib/tune/search.h"

namespace grpojit::tune {

class LiveSearch {
 public:
  // Candidates that are marked wrong never run.
  explicit LiveSearch(std::vector<Contest> contests);

  // Puts in the candidates that the next call should time.
  void enter_next(kernels::KernelSet& kernels) const;
  // The timing of those candidates, scaled to a common number of tokens.
  void report(const FamilySeconds& seconds);

  bool finished() const;
  // Once finished, each has its winner. Those that are not `conclusive` were too noisy to tell
  // close candidates apart.
  const std::vector<Contest>& contests() const { return contests_; }
  bool conclusive(size_t contest) const { return races_[contest].conclusive; }

 private:
  struct Race {
    std::vector<std::vector<double>> samples;  // Of each candidate.
    std::vector<size_t> running;               // In this round's order.
    size_t turn = 0;
    size_t rounds = 0;
    bool finished = false;
    bool conclusive = false;
  };

  void end_round(Race& race, Contest& contest);

  std::vector<Contest> contests_;
  std::vector<Race> races_;
  std::vector<double> totals_;
  std::minstd_rand random_{1};  // NOLINT(cert-msc*): the order need only be irregular.
};

}  // namespace grpojit::tune
