// The divergence of a row and its gradient, in three sweeps: the two softmaxes, each side's KL to
// the centre, and the gradient. Over a whole vocabulary, the first sweep gives a plain KL too. A
// cluster holds both rows in shared memory, so it reads them once.
#pragma once

#include "templates/distill/formulas.h"
#include "templates/distill/row_pair.h"

namespace grpojit::kernel {

struct Plus {
  float operator()(float a, float b) const { return a + b; }
};

// Calls `visit.operator()<kind>()`. One module serves every kind, for a branch in each run.
template <typename Visit>
GRPOJIT_INLINE void with_kind(DivergenceKind kind, Visit visit) {
  using enum DivergenceKind;
  if (kind == kForwardKl) return visit.template operator()<kForwardKl>();
  if (kind == kReverseKl) return visit.template operator()<kReverseKl>();
  visit.template operator()<kJsd>();
}

// A thread's sums, with each side's v measured from the largest logit that it has met there.
struct RunningSums {
  float maximum[kSides] = {-kLargestFloat, -kLargestFloat};
  ThreadSum sum[kSides] = {};
  ThreadSum weighted = 0;  // The student's sum of v 2^v.
  ThreadSum gap = 0;       // For a KL: of 2^v (v - the other side's v), on the side that weighs.

  template <DivergenceKind kKind>
  static constexpr int kWeighs = kKind == DivergenceKind::kForwardKl ? kTeacher : kStudent;

  template <DivergenceKind kKind>
  GRPOJIT_INLINE void rise_to(const float (&higher)[kSides], const float (&exponents)[kSides]) {
    float drops[kSides];
    float factors[kSides];
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      drops[side] = (maximum[side] - higher[side]) * exponents[side];
      factors[side] = fast_exp2(drops[side]);
      sum[side] *= factors[side];
      maximum[side] = higher[side];
    }
    weighted =
        weighted * factors[kStudent] + sum[kStudent] * at_least(drops[kStudent], kExponentFloor);
    if constexpr (kKind != DivergenceKind::kJsd) {
      constexpr int kOwn = kWeighs<kKind>;
      gap = sum[kOwn] == 0 ? 0 : gap * factors[kOwn] + sum[kOwn] * (drops[kOwn] - drops[1 - kOwn]);
    }
  }

  template <DivergenceKind kKind>
  GRPOJIT_INLINE void add(const PairRun& run, const float (&exponents)[kSides]) {
    float higher[] = {maximum[kStudent], maximum[kTeacher]};
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
#pragma unroll
      for (const float y : run.y[side]) higher[side] = at_least(y, higher[side]);
    }
    rise_to<kKind>(higher, exponents);
    float weighted_part = 0;
    float gap_part = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      float v[kSides];
      float powers[kSides];
#pragma unroll
      for (int side = 0; side < kSides; ++side) {
        v[side] = (run.y[side][i] - maximum[side]) * exponents[side];
        powers[side] = fast_exp2(v[side]);
        sum[side] += powers[side];
      }
      weighted_part = fma(powers[kStudent], at_least(v[kStudent], kExponentFloor), weighted_part);
      constexpr int kOwn = kWeighs<kKind>;
      if (kKind != DivergenceKind::kJsd && powers[kOwn] != 0)
        gap_part = fma(powers[kOwn], v[kOwn] - v[1 - kOwn], gap_part);
    }
    weighted += weighted_part;
    if constexpr (kKind != DivergenceKind::kJsd) gap += gap_part;
  }
};

// What the sweeps of one row share.
struct RowWork {
  const DivergenceArgs& args;
  const RowTeam& team;
  const RowPair& pair;
  float exponents[kSides];
  Softmaxes softmaxes;
  CentreKls kls;

  float log2_probability(const PairRun& run, int side, int i) const {
    return fma(run.y[side][i] - softmaxes.maximum[side], exponents[side],
               -softmaxes.log2_sum[side]);
  }
};

// It also sets `work.kls`, which holds for a KL over a whole vocabulary.
GRPOJIT_INLINE ShardSums sum_rows(RowWork& work, int rows_ahead) {
  const DivergenceKind kind = work.args.divergence.kind;
  RunningSums own;
  work.pair.first_sweep([&](const PairRun& run) {
    with_kind(kind, [&]<DivergenceKind kKind>() { own.add<kKind>(run, work.exponents); });
  });
  if (rows_ahead > 0) work.pair.prefetch(rows_ahead);
  float maxima[] = {own.maximum[kStudent], own.maximum[kTeacher]};
  work.team.reduce<0>(maxima, [](float a, float b) { return at_least(a, b); });
  with_kind(kind, [&]<DivergenceKind kKind>() { own.rise_to<kKind>(maxima, work.exponents); });
  float sums[] = {static_cast<float>(own.sum[kStudent]), static_cast<float>(own.sum[kTeacher]),
                  static_cast<float>(own.weighted), static_cast<float>(own.gap)};
  work.team.reduce<1>(sums, Plus{});
  const bool is_forward = kind == DivergenceKind::kForwardKl;
  const float mass = is_forward ? sums[kTeacher] : sums[kStudent];
  const float kl = sums[3] / mass + log2((is_forward ? sums[kStudent] : sums[kTeacher]) / mass);
  work.kls = is_forward ? CentreKls{{0, kl}} : CentreKls{{kl, 0}};
  return {{maxima[kStudent], maxima[kTeacher]}, {sums[kStudent], sums[kTeacher]}, sums[2]};
}

// Every rank merges in the same order, and so gets the same bits.
GRPOJIT_INLINE ShardSums merge_shards(const RowWork& work, int index) {
  const DivergenceArgs& args = work.args;
  PartialSums whole[kSides];
  float target_logit = 0;
#pragma unroll 1
  for (int rank = 0; rank < args.ranks; ++rank) {
    const ShardSums shard = args.shard_sums[i64{rank} * args.batch.token_count + index];
    target_logit += shard.target_logit;
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      PartialSums merged{at_least(shard.maximum[side], whole[side].maximum)};
      absorb(merged, whole[side], work.exponents[side]);
      absorb(merged, {shard.maximum[side], shard.sum[side], shard.weighted}, work.exponents[side]);
      whole[side] = merged;
    }
  }
  return {{whole[kStudent].maximum, whole[kTeacher].maximum},
          {whole[kStudent].sum, whole[kTeacher].sum},
          whole[kStudent].weighted,
          target_logit};
}

GRPOJIT_INLINE Softmaxes softmaxes_of(const ShardSums& sums, float student_exponent) {
  const float log2_sum = log2(sums.sum[kStudent]);
  const float target = (sums.target_logit - sums.maximum[kStudent]) * student_exponent;
  return {.maximum = {sums.maximum[kStudent], sums.maximum[kTeacher]},
          .log2_sum = {log2_sum, log2(sums.sum[kTeacher])},
          .entropy = (log2_sum - sums.weighted / sums.sum[kStudent]) * kLn2,
          .logprob = (target - log2_sum) * kLn2};
}

GRPOJIT_INLINE CentreKls compare_rows(const RowWork& work) {
  const Divergence& divergence = work.args.divergence;
  ThreadSum totals[kSides] = {};
  work.pair.sweep([&](int /*column*/, const PairRun& run) {
    CentreKls part{};
    with_kind(divergence.kind, [&]<DivergenceKind kKind>() {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        add_column<kKind>(divergence, work.log2_probability(run, kStudent, i),
                          work.log2_probability(run, kTeacher, i), part);
      }
    });
#pragma unroll
    for (int side = 0; side < kSides; ++side) totals[side] += part.of[side];
  });
  float kls[] = {static_cast<float>(totals[kStudent]), static_cast<float>(totals[kTeacher])};
  work.team.reduce<2>(kls, Plus{});
  return {{kls[kStudent], kls[kTeacher]}};
}

GRPOJIT_OUTLINE void store_any_run(char* row, Element element, int column, int count,
                                   Run<float> run) {
  store_run(row, element, column, count, run.values);
}

GRPOJIT_INLINE void store_gradient(const RowWork& work, char* row, int column, const PairRun& run,
                                   Run<float> gradient) {
  const DivergenceArgs& args = work.args;
  if (args.sides[kStudent].softcap) {
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      gradient.values[i] = through_cap<true>(gradient.values[i], run.y[kStudent][i]);
  }
  const int count = work.pair.end() - column;
#ifdef __CUDA_ARCH__
  if (args.is_chunk && args.gradient.element == Element::kBF16 && count >= kRun) {
    const auto pair = [&](int i) {
      return round_pair(gradient.values[i], gradient.values[i + 1], BFloat16{});
    };
    return __stcs(reinterpret_cast<uint4*>(row + column * sizeof(BFloat16)),
                  make_uint4(pair(0), pair(2), pair(4), pair(6)));
  }
#endif
  store_any_run(row, args.gradient.element, column, count, gradient);
}

// Returns the factor that it left out.
GRPOJIT_INLINE float differentiate_row(const RowWork& work, int row, const Token& token,
                                       const Coefficients& coefficients) {
  const DivergenceArgs& args = work.args;
  const bool apart = args.is_before_coefficients;
  const float slope = row_transform(args.sides[kStudent].transform, token).slope;
  float of_divergence = apart ? slope : coefficients.entries * slope;
  float of_logprob = apart ? (args.has_targets ? slope : 0.0F) : coefficients.logprob * slope;
  const float unit =
      args.is_chunk ? gradient_unit(work.kls, of_divergence, apart ? 0.0F : of_logprob) : 1.0F;
  of_divergence *= gradient_factor(args.divergence) / unit;
  of_logprob /= apart ? gradient_unit({}, 0, slope) : unit;
  char* const destination = row_in(args, args.gradient, row, token);

  work.pair.sweep([&](int column, const PairRun& run) {
    float probabilities[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      probabilities[i] = fast_exp2(work.log2_probability(run, kStudent, i));
    Run<float> gradient{};
    if (of_divergence != 0) {
      with_kind(args.divergence.kind, [&]<DivergenceKind kKind>() {
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          gradient.values[i] =
              of_divergence * divergence_slope<kKind>(args.divergence, work.kls,
                                                      work.log2_probability(run, kStudent, i),
                                                      work.log2_probability(run, kTeacher, i),
                                                      probabilities[i]);
        }
      });
    }
    if (of_logprob != 0) {
      const int target = token.target - args.first_column - column;
      Run<float> own;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        own.values[i] = of_logprob * ((i == target ? 1.0F : 0.0F) - probabilities[i]);
        if (!apart) gradient.values[i] += own.values[i];
      }
      if (apart) store_gradient(work, args.logprob_gradient.row(row), column, run, own);
    }
    store_gradient(work, destination, column, run, gradient);
  });
  return unit;
}

// The matrix library reads the rows after the list too, and 0 * NaN is NaN.
GRPOJIT_INLINE void clear_row(const DivergenceArgs& args, Team team, int row) {
  const RowPair pair(args, team, row, {});
  pair.for_each_run([&](int column) {
    store_any_run(args.gradient.row(row), args.gradient.element, column, pair.end() - column, {});
  });
  if (team.rank() == 0 && RowTeam::block() == 0) args.scales[row] = 0;
}

GRPOJIT_INLINE void sweep_row(const DivergenceArgs& args, Team team, const RowTeam& row_team,
                              int row, int index, bool prefetches) {
  const Token token = args.batch.tokens[index];
  const Coefficients coefficients = args.batch.coefficients[index];
  const RowPair pair(args, team, row, token);
  const bool leads = team.rank() == 0 && RowTeam::block() == 0;
  RowWork work{args,
               row_team,
               pair,
               {row_transform(args.sides[kStudent].transform, token).exponent,
                row_transform(args.sides[kTeacher].transform, token).exponent}};

  ShardSums sums{};
  if ((args.sweeps & kNormalise) != 0) {
    sums = sum_rows(work, prefetches ? args.wave : 0);
    if (leads && args.has_targets && token.target != kForeign)
      sums.target_logit = pair.student_logit(token.target);
    if (args.sweeps == kNormalise) {
      if (leads) args.shard_sums[i64{args.rank} * args.batch.token_count + index] = sums;
      return;
    }
  } else if (args.sweeps == kCompare) {
    sums = merge_shards(work, index);
  }
  if ((args.sweeps & kCompare) != 0) {
    work.softmaxes = softmaxes_of(sums, work.exponents[kStudent]);
    if (leads) args.results.softmaxes[index] = work.softmaxes;
    if (args.sweeps == kCompare || args.divergence.kind == DivergenceKind::kJsd)
      work.kls = compare_rows(work);
    if (leads) args.results.kls[index] = work.kls;
  } else {
    work.softmaxes = args.results.softmaxes[index];
    work.kls = args.results.kls[index];
  }
  if ((args.sweeps & kDifferentiate) == 0) return;
  const float unit = differentiate_row(work, row, token, coefficients);
  if (leads && args.is_chunk) args.scales[row] = unit;
}

GRPOJIT_KERNEL(divergence_rows, DivergenceArgs) {
  const int cluster = team.block() / RowTeam::blocks();
  const int first = cluster / args.wave * args.wave * args.rows_each + cluster % args.wave;
  const int end = smaller(first + args.wave * args.rows_each, args.rows.limit);
  const int count = args.rows.count();
  int next = first < count ? args.rows.token(first) : 0;
  RowTeam row_team(team);
#pragma unroll 1
  for (int row = first; row < end; row += args.wave, row_team.next_row()) {
    const int index = next;
    const bool has_next = row + args.wave < count;
    if (has_next) next = args.rows.token(row + args.wave);
    if (row < count) {
      sweep_row(args, team, row_team, row, index, has_next && args.prefetches);
    } else if ((args.sweeps & kDifferentiate) != 0 && args.is_chunk) {
      clear_row(args, team, row);
    }
  }
}

// A saved row is aligned, and padded to whole runs.
template <typename T>
GRPOJIT_INLINE void combine_rows(const DivergenceArgs& args, Team team, float of_divergence,
                                 float of_logprob) {
  auto* __restrict sums = reinterpret_cast<Run<T>*>(args.gradient.row(team.block()));
  const auto* __restrict terms =
      reinterpret_cast<const Run<T>*>(args.logprob_gradient.row(team.block()));
#pragma unroll 2
  for (int run = team.rank(); run < ceil_div(args.columns, kRun); run += Team::kSize) {
    Run<T> sum = sums[run];
    const Run<T> term = terms[run];
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      assign(sum.values[i], fma(of_logprob, to_float(term.values[i]),
                                weigh(of_divergence, to_float(sum.values[i]))));
    }
    sums[run] = sum;
  }
}

// Applies the coefficients to the gradients that a forward saved. A row with no gradient of its
// log-prob only gets its scale.
GRPOJIT_KERNEL(apply_coefficients, DivergenceArgs) {
  const int row = team.block();
  if (row >= args.rows.count()) return clear_row(args, team, row);
  const int index = args.rows.token(row);
  const Coefficients coefficients = args.batch.coefficients[index];
  if (coefficients.zero()) return clear_row(args, team, row);
  const CentreKls kls = args.results.kls[index];
  const float slope = row_transform(args.sides[kStudent].transform, args.batch.tokens[index]).slope;
  float scale = coefficients.entries * gradient_unit(kls, slope, 0);
  if (coefficients.logprob != 0) {
    const float unit =
        gradient_unit(kls, coefficients.entries * slope, coefficients.logprob * slope);
    const float of_divergence = scale / unit;
    const float of_logprob = coefficients.logprob * gradient_unit({}, 0, slope) / unit;
    const Element element = args.gradient.element;
    if (element == Element::kBF16) combine_rows<BFloat16>(args, team, of_divergence, of_logprob);
    if (element == Element::kF16) combine_rows<Float16>(args, team, of_divergence, of_logprob);
    if (element == Element::kF32) combine_rows<float>(args, team, of_divergence, of_logprob);
    scale = unit;
  }
  if (team.rank() == 0) args.scales[row] = scale;
}

// The weight product applies the largest scale itself. Where all tokens weigh alike, the hidden
// states then take only powers of two, and are not rounded. In fp32, as on the CPU, it is left
// at 1.
GRPOJIT_KERNEL(find_common_scale, DivergenceArgs) {
  if (args.gradient.element == Element::kF32) return;
  float largest = 0;
#pragma unroll 1
  for (int row = team.rank(); row < args.rows.limit; row += Team::kSize)
    largest = at_least(abs(args.scales[row]), largest);
  largest = team.reduce(largest, [](float a, float b) { return at_least(a, b); });
  if (team.rank() == 0) args.batch.summary->product_scalars[0] = largest > 0 ? largest : 1.0F;
}

}  // namespace grpojit::kernel
