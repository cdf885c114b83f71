#include "lib/tune/search.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace grpojit::tune {
namespace {

using Clock = std::chrono::steady_clock;

// A card takes about this long to settle at the clock that it can sustain.
constexpr double kWarmUpSeconds = 0.1;
constexpr int kMostWarmUps = 200;
constexpr size_t kLeastRounds = 2;
constexpr size_t kMostRounds = 15;
// After this many rounds, those far behind stop running, which leaves the time to close candidates.
constexpr size_t kRoundsBeforeCut = 3;
constexpr double kFarBehind = 1.05;
// As a share of the whole call. A smaller gain is within what two tunings differ by, and may come
// from drawing more power, which is paid for once the card throttles.
constexpr double kLeastGain = 0.015;
constexpr double kLeastGainSeconds = 1e-6;

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

class Search {
 public:
  Search(Trial& trial, const kernels::KernelSet& defaults, std::vector<Contest>& contests,
         Clock::time_point deadline)
      : trial_(trial),
        defaults_(defaults),
        contests_(contests),
        deadline_(deadline),
        running_(contests.size()) {}

  absl::Status run() {
    GRPOJIT_RETURN_IF_ERROR(check_candidates());
    GRPOJIT_RETURN_IF_ERROR(warm_up());
    for (size_t round = 1; round <= kMostRounds && width() > 1; ++round) {
      GRPOJIT_RETURN_IF_ERROR(run_round(round));
      if (out_of_time()) break;
      if (round >= kLeastRounds) take_medians();
      if (round >= kRoundsBeforeCut) drop_stragglers();
    }
    return absl::OkStatus();
  }

 private:
  bool out_of_time() const { return Clock::now() >= deadline_; }

  size_t width() const {
    size_t most = 0;
    for (const auto& running : running_) most = std::max(most, running.size());
    return most;
  }

  absl::Status check_candidates() {
    if (out_of_time()) return absl::OkStatus();
    GRPOJIT_ASSIGN_OR_RETURN(const cache::Key expected, trial_.check(defaults_));
    for (size_t i = 0; i < contests_.size(); ++i) {
      running_[i] = {&contests_[i].candidates.front()};
      for (Candidate& candidate : std::span(contests_[i].candidates).subspan(1)) {
        if (out_of_time()) return absl::OkStatus();
        check_candidate(trial_, defaults_, expected, contests_[i].family, candidate);
        if (!candidate.wrong) running_[i].push_back(&candidate);
      }
    }
    return absl::OkStatus();
  }

  absl::Status warm_up() {
    double busy = 0;
    for (int i = 0; i < kMostWarmUps && busy < kWarmUpSeconds && !out_of_time(); ++i) {
      GRPOJIT_ASSIGN_OR_RETURN(const auto seconds, trial_.time(defaults_));
      for (const double of_family : seconds) busy += of_family;
    }
    return absl::OkStatus();
  }

  // One run times a candidate of every family. Each round pairs them anew, since a kernel that
  // draws much power slows the next.
  absl::Status run_round(size_t round) {
    for (size_t turn = 0; turn < width() && !out_of_time(); ++turn) {
      const auto entrant = [&](size_t i) {
        return running_[i][(turn + round * (i + 1)) % running_[i].size()];
      };
      kernels::KernelSet kernels = defaults_;
      for (size_t i = 0; i < contests_.size(); ++i)
        kernels[contests_[i].family] = entrant(i)->loaded;
      GRPOJIT_ASSIGN_OR_RETURN(const auto seconds, trial_.time(kernels));
      totals_.push_back(std::reduce(seconds.begin(), seconds.end()));
      for (size_t i = 0; i < contests_.size(); ++i)
        samples_[entrant(i)].push_back(seconds[static_cast<size_t>(contests_[i].family)]);
    }
    return absl::OkStatus();
  }

  void take_medians() {
    for (const auto& [candidate, samples] : samples_) candidate->seconds = median(samples);
    for (Contest& contest : contests_) contest.least_gain = least_gain_in(median(totals_));
  }

  void drop_stragglers() {
    for (std::vector<Candidate*>& running : running_) {
      const double best = std::ranges::min(running, {}, &Candidate::seconds)->seconds;
      std::erase_if(running, [&](const Candidate* candidate) {
        return candidate->seconds > best * kFarBehind + kLeastGainSeconds;
      });
    }
  }

  Trial& trial_;
  const kernels::KernelSet& defaults_;
  std::vector<Contest>& contests_;
  Clock::time_point deadline_;
  std::vector<std::vector<Candidate*>> running_;  // Of each contest.
  std::map<Candidate*, std::vector<double>> samples_;
  std::vector<double> totals_;
};

}  // namespace

const Candidate& Contest::winner() const {
  const Candidate* best = &candidates.front();
  double to_beat = best->seconds - least_gain;
  for (const Candidate& candidate : candidates) {
    if (candidate.seconds == 0 || candidate.seconds >= to_beat) continue;
    best = &candidate;
    to_beat = candidate.seconds;
  }
  return *best;
}

double least_gain_in(double call_seconds) {
  return std::max(call_seconds * kLeastGain, kLeastGainSeconds);
}

void check_candidate(Trial& trial, kernels::KernelSet kernels, const cache::Key& expected,
                     kernels::Family family, Candidate& candidate) {
  kernels[family] = candidate.loaded;
  const absl::StatusOr<cache::Key> found = trial.check(kernels);
  candidate.wrong = !found.ok() || *found != expected;
}

absl::StatusOr<double> settled_seconds(Trial& trial, const kernels::KernelSet& kernels) {
  constexpr size_t kRuns = 5;
  std::vector<double> runs;
  for (double busy = 0;
       runs.size() <= kRuns || (busy < 2 * kWarmUpSeconds && runs.size() < kMostWarmUps);) {
    GRPOJIT_ASSIGN_OR_RETURN(const auto seconds, trial.time(kernels));
    busy += runs.emplace_back(std::reduce(seconds.begin(), seconds.end()));
  }
  return median({runs.end() - kRuns, runs.end()});
}

absl::Status search(Trial& trial, const kernels::KernelSet& defaults,
                    std::vector<Contest>& contests, Clock::time_point deadline) {
  return Search(trial, defaults, contests, deadline).run();
}

}  // namespace grpojit::tune
