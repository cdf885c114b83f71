// What the blocks' masses tell of a row and its filters, before any logit is read.
#pragma once

#include "templates/sampler/row.h"

namespace grpojit::kernel {

GRPOJIT_INLINE bool forbids_any(const SampledRow& row) {
  if (row.allowed == nullptr) return false;
  constexpr int kWords = ceil_div(spec::kVocab, 32);
  constexpr u32 kInLastWord = ~0U >> (kWords * 32 - spec::kVocab);
  const auto* words = reinterpret_cast<const u32*>(row.allowed);
  u32 forbidden = 0;
#pragma unroll 8
  for (int i = row.team.rank(); i < kWords; i += Team::kSize)
    forbidden |= ~words[i] & (i == kWords - 1 ? kInLastWord : ~0U);
  return row.team.sum(forbidden != 0 ? 1 : 0) != 0;
}

GRPOJIT_INLINE Survey survey_row(const SampledRow& row, const RowFilters& filters) {
  Rank top = rank_of(-kLargestFloat, 0);
  row.for_each_kept_block(kNoRank, [&](int block, BlockMass of) {
    top = smaller(top, rank_of(of.maximum, block * kScoreBlockColumns));
  });
  top = lowest_rank(row.team, top);
  double mass = 0;
  row.for_each_kept_block(kNoRank, [&](int /*block*/, BlockMass of) {
    mass += of.mass * row.power(of.maximum, logit_of(top));
  });
  return {top, row.team.sum(mass), filters.any() || forbids_any(row)};
}

GRPOJIT_INLINE Fault fault_of(const Survey& survey, const RowFilters& filters) {
  if (!filters.valid) return Fault::kSamplingSetting;
  if (survey.mass != survey.mass) return Fault::kLogitNotFinite;
  return logit_of(survey.top) < kLeastLogit ? Fault::kNothingToDraw : Fault::kNone;
}

GRPOJIT_INLINE bool keeps_only_best(const Survey& survey, const RowFilters& filters) {
  return filters.top_k == 1 || (filters.top_p < 1 && filters.top_p * survey.mass <= 1);
}

// Whether the outputs need sums or a count over the kept ids.
GRPOJIT_INLINE bool needs_sums(const DrawArgs& args, const Survey& survey) {
  return survey.is_cut || args.listed_ids > 0 || args.samples.support_sizes.data != nullptr;
}

// The ids of a row that its filters keep.
struct Kept {
  float best;  // Their highest logit.
  Rank cut = cut_at(kLeastLogit);
  bool is_short = false;  // Whether the short list has them all, which spares reading the row.

  RankRange range() const { return {rank_of(best, 0), cut}; }
};

// Keeps the ids that are at least `ratio` times as probable as the best.
GRPOJIT_INLINE Rank cut_to_ratio(const SampledRow& row, const Kept& kept, float ratio) {
  const float drop = log2(ratio) / row.transform.exponent;
  const float least = kept.best + drop;
  return smaller(kept.cut, least - kept.best < drop ? cut_above(least) : cut_at(least));
}

// For the fewest ids that have `share` of `mass`.
GRPOJIT_INLINE Search search_for_share(const SampledRow& row, const Kept& kept, float share,
                                       double mass) {
  // With a mean weight near 2^26, the weights' roundings add up to less than a float's, and few of
  // them reach the upper half of a bin.
  const auto rounded = static_cast<float>(mass);
  const float scale = power_of_two_below(0x1p26F * spec::kVocab) / power_of_two_below(rounded);
  // All the ids below this ratio together have less than the share that is left out.
  const float ratio = (1 - share) * rounded * (0.5F / spec::kVocab);
  // The float nearest to 0.8 is above it, and must still keep 8 of 10 equal ids.
  const auto goal = static_cast<u64>(share * (1 - 0x1p-24) * mass * scale) + 1;
  return {{kept.range().first, cut_to_ratio(row, kept, ratio)},
          goal,
          kept.best,
          row.transform.exponent,
          scale};
}

}  // namespace grpojit::kernel
