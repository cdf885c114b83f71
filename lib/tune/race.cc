#include "lib/tune/race.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace grpojit::tune {
namespace {

constexpr size_t kRoundsForASpread = 2;
constexpr size_t kLeastRounds = 5;
constexpr size_t kMostRounds = 40;
// A difference counts once it is this many standard errors.
constexpr double kSignificance = 3.5;
// As a share of the whole call. A smaller gain is within what two tunings differ by, and may come
// from drawing more power, which is paid for once the card throttles.
constexpr double kLeastGain = 0.015;
constexpr double kLeastGainSeconds = 1e-6;

double mean_of(const std::vector<double>& values) {
  return std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
}

// The standard deviation of a timing, pooled over the candidates.
double pooled_deviation(const Contest& contest) {
  double squares = 0;
  size_t freedom = 0;
  for (const Candidate& candidate : contest.candidates) {
    for (const double timing : candidate.timings)
      squares += std::pow(timing - candidate.seconds, 2);
    if (!candidate.wrong) freedom += candidate.timings.size() - 1;
  }
  return std::sqrt(squares / static_cast<double>(freedom));
}

}  // namespace

double total_of(const FamilySeconds& seconds) {
  double total = 0;
  for (const auto& [family, own] : seconds) total += own;
  return total;
}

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

Race::Race(std::vector<Contest> contests) : contests_(std::move(contests)) {
  for (const Contest& contest : contests_) {
    Progress& progress = progress_.emplace_back();
    for (size_t i = 0; i < contest.candidates.size(); ++i) {
      if (!contest.candidates[i].wrong) progress.running.push_back(i);
    }
  }
}

op::KernelSet Race::with_entrants(op::KernelSet kernels) const {
  for (size_t i = 0; i < contests_.size(); ++i) {
    const auto& [running, turn, rounds, finished] = progress_[i];
    const Contest& contest = contests_[i];
    kernels[contest.family] =
        (finished ? contest.winner() : contest.candidates[running[turn]]).loaded;
  }
  return kernels;
}

void Race::report(const FamilySeconds& seconds) {
  totals_.push_back(total_of(seconds));
  for (size_t i = 0; i < contests_.size(); ++i) {
    Progress& progress = progress_[i];
    Contest& contest = contests_[i];
    if (progress.finished) continue;
    contest.candidates[progress.running[progress.turn]].timings.push_back(
        seconds.contains(contest.family) ? seconds.at(contest.family) : 0);
    if (++progress.turn == progress.running.size()) end_round(progress, contest);
  }
}

void Race::end_round(Progress& progress, Contest& contest) {
  auto& [running, turn, rounds, finished] = progress;
  turn = 0;
  // In a fixed order, one candidate might always get a step's shortest micro-batch, or always
  // follow a kernel that draws much power.
  std::ranges::shuffle(running, random_);
  if (++rounds < kRoundsForASpread) return;

  for (const size_t i : running)
    contest.candidates[i].seconds = mean_of(contest.candidates[i].timings);
  const double doubt =
      kSignificance * pooled_deviation(contest) * std::sqrt(2 / static_cast<double>(rounds));
  const double least_gain = std::max(mean_of(totals_) * kLeastGain, kLeastGainSeconds);
  contest.least_gain = std::max(least_gain, doubt);
  if (rounds < kLeastRounds) return;

  const auto seconds_of = [&](size_t i) { return contest.candidates[i].seconds; };
  const double best = seconds_of(std::ranges::min(running, {}, seconds_of));
  std::erase_if(running, [&](size_t i) { return seconds_of(i) > best + doubt; });
  contest.conclusive = running.size() == 1 || doubt <= least_gain;
  finished = contest.conclusive || rounds == kMostRounds;
}

bool Race::finished() const { return std::ranges::all_of(progress_, &Progress::finished); }

}  // namespace grpojit::tune
