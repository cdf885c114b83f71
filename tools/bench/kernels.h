// Makes the workloads' data and their float64 answers on the device. It is compiled at run time,
// after kernel_args.h, and shares no arithmetic with the library. One block takes one row.
#pragma once

#include "templates/device/team.h"
#include "templates/head/tokens.h"

namespace grpojit::kernel {

enum Draw { kWeight, kNoise, kPeak, kPeakHeight, kGumbel, kDrift, kSupportSize };

// SplitMix64, as a hash.
inline u64 random_bits(Draw draw, int row, int column) {
  u64 x = (static_cast<u64>(draw) << 58 ^ static_cast<u64>(row) << 30 ^ column) + 1;
  x *= 0x9e3779b97f4a7c15ULL;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ x >> 27) * 0x94d049bb133111ebULL;
  return x ^ x >> 31;
}

inline float to_uniform(u64 bits) {
  return (static_cast<float>(bits & 0x7fffff) + 0.5F) * 0x1p-23F;
}

inline float normal(Draw draw, int row, int column) {
  const u64 bits = random_bits(draw, row, column);
  return sqrt(-2 * log(to_uniform(bits))) * GRPOJIT_MATH(cosf)(6.2831853F * to_uniform(bits >> 32));
}

inline float read_at(const Field& matrix, int row, int column) {
  return read_float(matrix.row(row) + column * element_bytes(matrix.element), matrix.element);
}

template <typename Value>
inline void fill_row(const BenchArgs& args, Team team, Value value) {
  char* row = args.matrix.row(team.block());
  for (int column = team.rank(); column < args.columns; column += Team::kSize) {
    if (args.matrix.element == Element::kF32) {
      reinterpret_cast<float*>(row)[column] = value(column);
    } else {
      assign(reinterpret_cast<BFloat16*>(row)[column], value(column));
    }
  }
}

GRPOJIT_KERNEL(fill_weight, BenchArgs) {
  const float deviation = 1 / sqrt(static_cast<float>(args.columns));
  fill_row(args, team,
           [&](int column) { return deviation * normal(kWeight, team.block(), column); });
}

// Hidden states if there is a weight, and otherwise logits with the same distribution.
GRPOJIT_KERNEL(fill_policy, BenchArgs) {
  const int row = team.block();
  const auto peak = static_cast<int>(random_bits(kPeak, row, 0) % args.vocab);
  const float height = 12 + 14 * to_uniform(random_bits(kPeakHeight, row, 0));
  fill_row(args, team, [&](int column) {
    const float direction = args.weight.data != nullptr ? read_at(args.weight, peak, column)
                                                        : static_cast<float>(column == peak);
    return args.input_scale * (2 * normal(kNoise, row, column) + height * direction);
  });
}

GRPOJIT_KERNEL(widen_rows, BenchArgs) {
  double* to = args.wide + i64{team.block()} * args.columns;
  for (int column = team.rank(); column < args.columns; column += Team::kSize)
    to[column] = read_at(args.matrix, args.first_row + team.block(), column);
}

template <typename T>
inline T team_maximum(Team team, T value) {
  return team.reduce(value, [](T a, T b) { return larger(a, b); });
}

// The column with the highest `key`.
template <typename Key>
inline int best_column(const BenchArgs& args, Team team, Key key) {
  double best = -1e300;
  int choice = -1;
  for (int column = team.rank(); column < args.columns; column += Team::kSize) {
    const double own = key(column);
    if (own > best) choice = column;
    best = larger(best, own);
  }
  return team_maximum(team, best == team_maximum(team, best) ? choice : -1);
}

struct Softmax {
  double log_normaliser;
  double entropy;
};

inline Softmax softmax_of(const BenchArgs& args, Team team, const double* z) {
  const double maximum = z[best_column(args, team, [&](int column) { return z[column]; })];
  double sum = 0;
  double weighted = 0;
  for (int column = team.rank(); column < args.columns; column += Team::kSize) {
    const double power = GRPOJIT_MATH(exp)(z[column] - maximum);
    sum += power;
    weighted += power * (z[column] - maximum);
  }
  sum = team.sum(sum);
  const double log_sum = GRPOJIT_MATH(log)(sum);
  return {maximum + log_sum, log_sum - team.sum(weighted) / sum};
}

// Lists the target and the most probable other ids, as many as top-p sampling tends to keep, and
// gives every other column a probability of 0.
inline void truncate_to_support(const BenchArgs& args, Team team, int row, int target, double* z) {
  constexpr float kAlone = 0.47F;
  constexpr float kMeanMore = 13;
  const u64 bits = random_bits(kSupportSize, row, 0);
  const int drawn = 2 + static_cast<int>(-kMeanMore * log(to_uniform(bits >> 32)));
  const int size =
      to_uniform(bits) < kAlone ? 1 : smaller(drawn, smaller(kReplayWidth, args.columns));
  int* ids = args.support_ids + i64{row} * kReplayWidth;
  double floor = 1e300;
  for (int k = 0; k < kReplayWidth; ++k) {
    int id = k == 0 ? target : -1;
    if (k > 0 && k < size) {
      id = best_column(args, team, [&](int column) {
        return column != target && z[column] < floor ? z[column] : -1e300;
      });
      if (id >= 0) floor = z[id];
    }
    if (team.rank() == 0) ids[k] = id;
  }
  team.sync();
  for (int column = team.rank(); column < args.columns; column += Team::kSize) {
    if (column != target && z[column] < floor) z[column] = -1e30;
  }
  team.sync();
}

// Samples each row's token, records its log-prob and entropy, and replaces the logits with the
// gradient of the default loss.
GRPOJIT_KERNEL(sample_rows, BenchArgs) {
  const int row = args.first_row + team.block();
  double* z = args.wide + i64{team.block()} * args.columns;
  const auto perturbed = [&](int column) {
    return z[column] - log(-log(to_uniform(random_bits(kGumbel, row, column))));
  };
  const int target = args.keeps_ids ? args.token_ids[row] : best_column(args, team, perturbed);
  const double target_logit = z[target];
  Softmax softmax = softmax_of(args, team, z);
  const double entropy = softmax.entropy;
  if (args.support_ids != nullptr) {
    truncate_to_support(args, team, row, target, z);
    softmax = softmax_of(args, team, z);
    if (team.rank() == 0) args.support_entropy[row] = softmax.entropy;
  }
  const double logprob = target_logit - softmax.log_normaliser;
  const auto old = static_cast<float>(logprob + 0.02 * normal(kDrift, row, 0));
  if (team.rank() == 0) {
    args.token_ids[row] = target;
    args.old_logprobs[row] = old;
    args.row_results[2 * row] = args.mask[row] ? logprob : 0;
    args.row_results[2 * row + 1] = args.mask[row] ? entropy : 0;
  }

  const double ratio = GRPOJIT_MATH(exp)(logprob - old);
  const double advantage = args.advantages[row];
  const bool clipped = advantage > 0 ? ratio > 1.2 : ratio < 0.8;
  const double slope = clipped || !args.mask[row] ? 0 : -advantage * ratio / args.live_tokens;
  for (int column = team.rank(); column < args.columns; column += Team::kSize) {
    z[column] = slope * ((column == target ? 1 : 0) -
                         GRPOJIT_MATH(exp)(z[column] - softmax.log_normaliser));
  }
}

// Each row's squared error against `wide`, and the squared norm of `wide`.
GRPOJIT_KERNEL(compare_rows, BenchArgs) {
  const i64 start = i64{team.block()} * args.columns;
  double error = 0;
  double norm = 0;
  for (int column = team.rank(); column < args.columns; column += Team::kSize) {
    const double want = args.wide[start + column];
    const double difference = read_at(args.matrix, team.block(), column) - want;
    error += difference * difference;
    norm += want * want;
  }
  error = team.sum(error);
  norm = team.sum(norm);
  if (team.rank() != 0) return;
  args.row_results[2 * team.block()] = error;
  args.row_results[2 * team.block() + 1] = norm;
}

// Reads `packs` runs of 16 bytes, and does nothing else that the compiler can see through.
GRPOJIT_KERNEL(read_once, BenchArgs) {
  struct alignas(16) Pack {
    u64 low;
    u64 high;
  };
  const i64 first = i64{team.block()} * kReadPacksPerBlock + team.rank();
  u64 mixed = 0;
#pragma unroll 8
  for (int i = 0; i < kReadPacksPerBlock; i += Team::kSize) {
    const Pack pack =
        reinterpret_cast<const Pack*>(args.weight.data)[smaller(first + i, args.packs - 1)];
    mixed ^= pack.low + pack.high;
  }
  if (mixed == 0x0123456789abcdefULL) args.row_results[0] = 0;
}

}  // namespace grpojit::kernel
