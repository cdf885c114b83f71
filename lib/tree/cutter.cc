// A micro-batch is a run of the sorted sequences. A greedy cut gives the least number of runs, and
// dynamic programming then moves the cuts to where they cost least.

#include "lib/tree/cutter.h"

#include <algorithm>
#include <numeric>

#include "lib/tree/sequences.h"

namespace grpojit::tree {
namespace {

// Where each run begins, and then where the last one ends.
using Cuts = std::vector<int64_t>;

struct SortedRuns {
  std::vector<SortedSequence> sequences;
  std::vector<int64_t> running_loads;
  int64_t max_load;

  int64_t size() const { return std::ssize(sequences); }

  // The size of the run's own tree.
  int64_t tokens(int64_t begin, int64_t end) const {
    return int64_t{sequences[end - 1].tree_size} - sequences[begin].tree_size +
           sequences[begin].length;
  }

  bool fits(int64_t begin, int64_t end, int64_t max_tokens) const {
    return tokens(begin, end) <= max_tokens &&
           running_loads[end] - running_loads[begin] <= max_load;
  }

  // Makes each run as long as fits, but leaves enough sequences for `at_least` runs. A run has one
  // sequence even if that does not fit.
  Cuts greedy(int64_t max_tokens, int64_t at_least) const {
    Cuts cuts{0};
    for (int64_t end = 1; end <= size(); ++end) {
      if (end == size() || size() - end <= at_least - std::ssize(cuts) ||
          !fits(cuts.back(), end + 1, max_tokens))
        cuts.push_back(end);
    }
    return cuts;
  }

  // Exactly `count` runs, under the lowest limit that allows so few.
  Cuts evenest_greedy(int64_t max_tokens, int64_t count) const {
    int64_t low = 0;
    int64_t high = std::min(max_tokens, tokens(0, size()));
    while (low < high) {
      const int64_t middle = std::midpoint(low, high);
      if (std::ssize(greedy(middle, count)) - 1 == count) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return greedy(high, count);
  }
};

// Finds the cheapest cuts, for as many runs as its starting point has.
class CutSearch {
 public:
  CutSearch(const SortedRuns& runs, int64_t max_tokens) : runs_(runs), max_tokens_(max_tokens) {}

  Cuts improve(Cuts cuts) {
    const int64_t count = std::ssize(cuts) - 1;
    even_share_ = std::max(1.0, static_cast<double>(runs_.tokens(0, runs_.size())) / count);
    // A cut may pass this many of its neighbours: all in a usual batch, and in a huge one so few
    // that the work stays nearly linear.
    const int64_t freedom = std::max<int64_t>(2, (int64_t{1} << 16) / runs_.size());
    // For each cut, its first possible place and where that place lies in `best_begins_`.
    std::vector<std::pair<int64_t, size_t>> windows(count + 1);
    costs_ = {0};
    for (int64_t cut = 1; cut <= count; ++cut) {
      earlier_first_ = first_;
      earlier_costs_.swap(costs_);
      const int64_t earlier_last = earlier_first_ + std::ssize(earlier_costs_) - 1;
      first_ = std::max(earlier_first_ + 1, cuts[std::max<int64_t>(cut - freedom, 0)]);
      const int64_t bound = cuts[std::min(cut + freedom, count)];
      int64_t last = std::min(earlier_last + 1, bound);
      while (last < bound && runs_.fits(earlier_last, last + 1, max_tokens_)) ++last;

      windows[cut] = {first_, best_begins_.size()};
      costs_.resize(last - first_ + 1);
      best_begins_.resize(best_begins_.size() + costs_.size());
      solve(first_, last, earlier_first_, earlier_last);
    }
    for (int64_t cut = count; cut > 0; --cut)
      cuts[cut - 1] = best_begins_[windows[cut].second + (cuts[cut] - windows[cut].first)];
    return cuts;
  }

 private:
  // The run's tokens, which count any sharing that its cut lost, and a charge for imbalance: twice
  // the even share, or none, costs an eighth of that share.
  double cost(int64_t begin, int64_t end) const {
    const auto tokens = static_cast<double>(runs_.tokens(begin, end));
    return tokens + (tokens - even_share_) * (tokens - even_share_) / (8 * even_share_);
  }

  // Finds the best begin for each end in [first_end, last_end]. The cost is convex, so a later end
  // never has an earlier begin, and each half needs only its side of the candidates.
  void solve(int64_t first_end, int64_t last_end, int64_t first_begin, int64_t last_begin) {
    if (first_end > last_end) return;
    const int64_t end = std::midpoint(first_end, last_end);
    int64_t best = std::min(last_begin, end - 1);
    double least = std::numeric_limits<double>::infinity();
    for (int64_t begin = best; begin >= first_begin && runs_.fits(begin, end, max_tokens_);
         --begin) {
      const double total = earlier_costs_[begin - earlier_first_] + cost(begin, end);
      if (total < least) std::tie(least, best) = std::pair(total, begin);
    }
    costs_[end - first_] = least;
    best_begins_[best_begins_.size() - costs_.size() + (end - first_)] = best;
    solve(first_end, end - 1, first_begin, best);
    solve(end + 1, last_end, best, last_begin);
  }

  const SortedRuns& runs_;
  int64_t max_tokens_;
  double even_share_ = 1;
  // The least cost of all the runs up to each place of this cut, and of the cut before.
  int64_t first_ = 0;
  int64_t earlier_first_ = 0;
  std::vector<double> costs_, earlier_costs_;
  std::vector<int32_t> best_begins_;
};

}  // namespace

absl::StatusOr<MicroBatches> cut(const Trie& trie, const MicroBatchLimits& limits) {
  if (limits.max_tokens < 1)
    return invalid("max_tokens is ", limits.max_tokens, "; wanted 1 or more");
  if (limits.at_least < 0 || limits.at_least > kMaxCount)
    return invalid("at_least is ", limits.at_least, "; wanted 0 to ", kMaxCount);
  SortedRuns runs{.sequences = trie.sorted_sequences(), .max_load = limits.max_load};
  std::vector<uint32_t> order;
  order.reserve(runs.size());
  for (const SortedSequence& sequence : runs.sequences) {
    if (sequence.length > limits.max_tokens) {
      return invalid("sequence ", sequence.index, " has ", sequence.length,
                     " tokens, which is more than max_tokens, ", limits.max_tokens);
    }
    order.push_back(sequence.index);
  }
  GRPOJIT_ASSIGN_OR_RETURN(runs.running_loads, running_loads(limits, order));

  const int64_t count = std::ssize(runs.greedy(limits.max_tokens, limits.at_least)) - 1;
  MicroBatches result{.count = static_cast<int32_t>(std::max(count, limits.at_least)),
                      .of_sequence = std::vector<int32_t>(order.size())};
  if (count <= 1) return result;
  const Cuts cuts =
      CutSearch(runs, limits.max_tokens).improve(runs.evenest_greedy(limits.max_tokens, count));
  for (int32_t run = 0; run < count; ++run) {
    for (int64_t place = cuts[run]; place < cuts[run + 1]; ++place)
      result.of_sequence[order[place]] = run;
  }
  return result;
}

}  // namespace grpojit::tree
