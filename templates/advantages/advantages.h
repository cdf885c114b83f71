// Rewards to advantages, group by group.
#pragma once

#include "templates/advantages/args.h"
#include "templates/device/fields.h"
#include "templates/device/team.h"

namespace grpojit::kernel {

GRPOJIT_INLINE double read_reward(const AdvantagesArgs& args, int index) {
  const char* address = args.rewards.row(index);
  switch (const Element element = args.rewards.element) {
    case Element::kF64:
      return read<double>(address);
    case Element::kBool:
    case Element::kU8:
      return read<unsigned char>(address);
    case Element::kI8:
      return read<signed char>(address);
    case Element::kI16:
      return read<short>(address);
    case Element::kI32:
    case Element::kI64:
      return static_cast<double>(read_index(address, element));
    default:
      return read_float(address, element);
  }
}

// The moments of the rewards that are not NaN. They are measured from one of those rewards, so
// that equal rewards give exactly 0.
struct Moments {
  double origin = 0;
  double count = 0;
  double sum = 0;
  double squares = 0;

  void add(double reward) {
    if (reward != reward) return;
    count += 1;
    sum += reward - origin;
    squares += (reward - origin) * (reward - origin);
  }
  double centred(double reward) const { return (reward - origin) - sum / count; }
  double deviation() const {
    if (count < 2) return 0;
    return GRPOJIT_MATH(sqrt)(larger(squares - sum * sum / count, 0.0) / (count - 1));
  }
};

inline Moments moments_of(const AdvantagesArgs& args, int begin, int end, int offset, int stride) {
  Moments moments;
  for (int i = begin; i < end; ++i) {
    moments.origin = read_reward(args, i);
    if (moments.origin == moments.origin) break;
  }
  for (int i = begin + offset; i < end; i += stride) moments.add(read_reward(args, i));
  return moments;
}

// How far a group's best reward, at `index`, leads the next. A tie leads by 0.
struct Lead {
  int index = -1;
  double margin = 0;
};

inline Lead lead_of(const AdvantagesArgs& args, int begin, int end) {
  int index = -1;
  double best = -infinity();
  double second = -infinity();
  for (int i = begin; i < end; ++i) {
    const double reward = read_reward(args, i);
    if (reward != reward) continue;
    second = larger(second, smaller(reward, best));
    if (reward >= best) index = i;
    best = larger(best, reward);
  }
  return {index, best - second};
}

// What a group's rewards, less their baseline, are divided by.
inline double divisor_of(const AdvantagesArgs& args, const Moments& group, const Moments& batch,
                         int nonzero) {
  const bool lone = group.count == 1;
  switch (args.estimator) {
    case AdvantageEstimator::kGrpo:
    case AdvantageEstimator::kPassAtK:
      return (lone ? 1 : group.deviation()) + args.epsilon;
    case AdvantageEstimator::kBatchScaled:
      return batch.deviation() + args.epsilon;
    case AdvantageEstimator::kLeaveOneOut:
      return lone ? 1 : (group.count - 1) / group.count;
    case AdvantageEstimator::kGpg:
      return larger(nonzero, 1) / batch.count;
    default:
      return 1;
  }
}

GRPOJIT_KERNEL(group_advantages, AdvantagesArgs) {
  const auto store = [&](int index, double value) {
    *reinterpret_cast<float*>(args.advantages.row(index)) = static_cast<float>(value);
  };
  const bool uneven = args.offsets.data != nullptr;
  const int bad =
      uneven ? first_bad_offset(team, args.offsets, args.groups, args.count) : kNoPosition;
  if (team.rank() == 0 && args.status != nullptr) {
    *args.status = bad == kNoPosition ? 0 : status_word(Fault::kGroupOffsets, bad);
  }
  if (bad != kNoPosition) {
    for (int i = team.rank(); i < args.count; i += Team::kSize) store(i, not_a_number());
    return;
  }

  Moments batch = moments_of(args, 0, args.count, team.rank(), Team::kSize);
  batch = {batch.origin, team.sum(batch.count), team.sum(batch.sum), team.sum(batch.squares)};
  int nonzero = 0;
  if (args.estimator == AdvantageEstimator::kGpg) {
    for (int i = team.rank(); i < args.count; i += Team::kSize) {
      const double reward = read_reward(args, i);
      nonzero += reward == reward && reward != 0 ? 1 : 0;
    }
    nonzero = team.sum(nonzero);
  }
  const bool pass_at_k = args.estimator == AdvantageEstimator::kPassAtK ||
                         args.estimator == AdvantageEstimator::kUnscaledPassAtK;

  const auto start_of = [&](int group) {
    if (!uneven) return group * args.group_size;
    return static_cast<int>(read_index(args.offsets.row(group), args.offsets.element));
  };
  for (int group = team.rank(); group < args.groups; group += Team::kSize) {
    const int begin = start_of(group);
    const int end = start_of(group + 1);
    const Moments moments = moments_of(args, begin, end, 0, 1);
    const double divisor = divisor_of(args, moments, batch, nonzero);
    const Lead lead = pass_at_k ? lead_of(args, begin, end) : Lead{};
    for (int i = begin; i < end; ++i) {
      const double reward = read_reward(args, i);
      double centred = moments.centred(reward);
      if (pass_at_k && moments.count > 1) centred = i == lead.index ? lead.margin : 0;
      if (args.keep_lone_rewards && moments.count == 1) centred = reward;
      if (reward != reward) centred = 0;
      store(i, centred == 0 ? 0 : centred / divisor);
    }
  }
}

}  // namespace grpojit::kernel
