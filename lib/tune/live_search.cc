#include "lib/tune/live_search.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace grpojit::tune {
namespace {

constexpr size_t kLeastLiveRounds = 5;
constexpr size_t kMostLiveRounds = 40;
// A difference counts once it is this many standard errors.
constexpr double kSignificance = 3.5;

double mean_of(const std::vector<double>& values) {
  return std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
}

// The standard deviation of a timing, pooled over the candidates.
double pooled_deviation(const std::vector<std::vector<double>>& samples) {
  double squares = 0;
  size_t freedom = 0;
  for (const std::vector<double>& of_one : samples) {
    if (of_one.empty()) continue;
    const double mean = mean_of(of_one);
    for (const double sample : of_one) squares += (sample - mean) * (sample - mean);
    freedom += of_one.size() - 1;
  }
  return std::sqrt(squares / static_cast<double>(freedom));
}

}  // namespace

LiveSearch::LiveSearch(std::vector<Contest> contests) : contests_(std::move(contests)) {
  for (const Contest& contest : contests_) {
    Race& race = races_.emplace_back();
    race.samples.resize(contest.candidates.size());
    for (size_t i = 0; i < contest.candidates.size(); ++i) {
      if (!contest.candidates[i].wrong) race.running.push_back(i);
    }
  }
}

void LiveSearch::enter_next(kernels::KernelSet& kernels) const {
  for (size_t i = 0; i < races_.size(); ++i) {
    const Race& race = races_[i];
    const Contest& contest = contests_[i];
    kernels[contest.family] =
        (race.finished ? contest.winner() : contest.candidates[race.running[race.turn]]).loaded;
  }
}

void LiveSearch::report(const FamilySeconds& seconds) {
  totals_.push_back(std::reduce(seconds.begin(), seconds.end()));
  for (size_t i = 0; i < races_.size(); ++i) {
    Race& race = races_[i];
    if (race.finished) continue;
    race.samples[race.running[race.turn]].push_back(
        seconds[static_cast<size_t>(contests_[i].family)]);
    if (++race.turn == race.running.size()) end_round(race, contests_[i]);
  }
}

void LiveSearch::end_round(Race& race, Contest& contest) {
  race.turn = 0;
  // In a fixed order, one candidate might always get a step's shortest micro-batch.
  std::ranges::shuffle(race.running, random_);
  if (++race.rounds < kLeastLiveRounds) return;

  for (const size_t i : race.running) contest.candidates[i].seconds = mean_of(race.samples[i]);
  const double doubt = kSignificance * pooled_deviation(race.samples) *
                       std::sqrt(2 / static_cast<double>(race.rounds));
  const double least_gain = least_gain_in(mean_of(totals_));
  contest.least_gain = std::max(least_gain, doubt);
  const auto seconds_of = [&](size_t i) { return contest.candidates[i].seconds; };
  const double best = seconds_of(std::ranges::min(race.running, {}, seconds_of));
  std::erase_if(race.running, [&](size_t i) { return seconds_of(i) > best + doubt; });
  race.conclusive = race.running.size() == 1 || doubt <= least_gain;
  race.finished = race.conclusive || race.rounds == kMostLiveRounds;
}

bool LiveSearch::finished() const { return std::ranges::all_of(races_, &Race::finished); }

}  // namespace grpojit::tune
