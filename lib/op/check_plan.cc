#include <algorithm>
#include <map>
#include <numeric>

#include "lib/op/plan.h"

namespace grpojit::op {
namespace {

// Steps from `first` to `last`. It is empty for a value that nothing uses.
struct StepRange {
  int first = INT32_MAX;
  int last = -1;
};

template <typename... Parts>
absl::Status flaw(const Plan& plan, const Parts&... parts) {
  return absl::InternalError(
      concat("the plan for ", plan.operation, " is wrong, so please report this: ", parts...));
}

// The steps during which each value is needed.
absl::StatusOr<std::vector<StepRange>> live_ranges(const Plan& plan) {
  const auto count = static_cast<int>(plan.steps.size());
  std::vector<StepRange> lives(plan.values.size());
  for (size_t i = 0; i < lives.size(); ++i) {
    if ((plan.values[i].lifetime & kInput) != 0) lives[i].first = -1;
    if ((plan.values[i].lifetime & kOutput) != 0) lives[i].last = count;
  }
  std::vector<StepRange> loops;  // Around the step, from the outermost.
  for (int i = 0; i < count; ++i) {
    const Step& step = plan.steps[i];
    while (!loops.empty() && loops.back().last < i) loops.pop_back();
    for (const Use& use : step.uses) {
      const Value& value = plan.values[use.value];
      StepRange& life = lives[use.value];
      if (use.rows > value.region.rows || use.columns > value.region.columns)
        return flaw(plan, step.action.name, " passes the end of ", value.name);
      if (life.first > i && use.access != Access::kWrite && use.access != Access::kBuild)
        return flaw(plan, step.action.name, " reads ", value.name, " before it is written");
      // What comes from before a loop, or is built up over it, must last through all its rounds.
      const bool builds_up = use.access == Access::kBuild || (value.lifetime & kOutput) != 0;
      const auto loop = std::ranges::find_if(
          loops, [&](const StepRange& around) { return builds_up || life.first < around.first; });
      const StepRange needed = loop != loops.end() ? *loop : StepRange{i, i + step.body};
      life = {std::min(life.first, needed.first), std::max(life.last, needed.last)};
    }
    if (step.body > 0) loops.push_back({i, i + step.body});
  }
  return lives;
}

// Takes the values in the order in which they are first needed. Each displaces those in its way,
// which must be done with by then.
absl::Status check_overlaps(const Plan& plan, const std::vector<StepRange>& lives) {
  std::vector<size_t> order(lives.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) { return std::pair(lives[i].first, i); });
  std::map<std::pair<Space, int64_t>, size_t> by_end;
  for (const size_t i : order) {
    const Region& region = plan.values[i].region;
    if (region.bytes() == 0 || lives[i].first > lives[i].last) continue;
    const int64_t end = region.offset + region.bytes();
    auto next = by_end.upper_bound({region.space, region.offset});
    for (; next != by_end.end(); next = by_end.erase(next)) {
      const Value& other = plan.values[next->second];
      if (other.region.space != region.space || other.region.offset >= end) break;
      if (lives[next->second].last >= lives[i].first) {
        return flaw(plan, plan.values[i].name, " and ", other.name,
                    " share memory while both are needed");
      }
    }
    by_end.emplace_hint(next, std::pair(region.space, end), i);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status check_plan(const Plan& plan) {
  GRPOJIT_ASSIGN_OR_RETURN(const std::vector<StepRange> lives, live_ranges(plan));
  size_t written = 0;  // Of the lent output.
  for (size_t i = 0; i < lives.size(); ++i) {
    const auto& [name, region, lifetime] = plan.values[i];
    if (region.bytes() == 0) continue;
    const int64_t end = region.offset + region.bytes();
    if (region.offset < 0 || end > static_cast<int64_t>(plan.bytes[region.space]))
      return flaw(plan, name, " does not fit its memory");
    if (region.space == kLentOutput && (lifetime & kOutput) != 0) {
      if (lives[i].first <= lives[i].last) written += region.bytes();
    } else if (region.offset % kBufferAlignment != 0) {
      return flaw(plan, name, " is not aligned");
    }
  }
  if (written != plan.bytes[kLentOutput]) return flaw(plan, "part of an output is never written");
  return check_overlaps(plan, lives);
}

}  // namespace grpojit::op
