// The order of a row's ids, and what the sampler's kernels publish.
#pragma once

#include "templates/abi/sampler.h"
#include "templates/common/fields.h"

namespace grpojit::kernel {

// It is its own inverse.
GRPOJIT_INLINE u32 flip_to_descending(u32 bits) {
  return bits >> 31 != 0 ? bits : bits ^ 0x7fffffffU;
}

GRPOJIT_INLINE Rank rank_of(float y, int id) {
  // Adding 0 makes -0 tie with 0.
  return u64{flip_to_descending(bit_cast<u32>(y + 0.0F))} << 32 | static_cast<u32>(id);
}
GRPOJIT_INLINE int id_of(Rank rank) { return static_cast<int>(static_cast<u32>(rank)); }
GRPOJIT_INLINE float logit_of(Rank rank) {
  return bit_cast<float>(flip_to_descending(static_cast<u32>(rank >> 32)));
}

struct RankRange {
  Rank first;
  Rank last;

  RankRange(Rank from, Rank to) : first(from), last(to) {}
  RankRange(Rank cut) : first(rank_of(infinity(), 0)), last(cut) {}  // NOLINT: all up to a cut.

  bool holds(Rank rank) const { return rank >= first && rank <= last; }
  // Quicker, and as good unless the logit ties with an end's.
  bool may_hold(float y) const { return y <= logit_of(first) && y >= logit_of(last); }
};

// The cut that keeps the logits of `least` and more.
GRPOJIT_INLINE Rank cut_at(double least) {
  const auto rounded = static_cast<float>(least);
  const Rank cut = rank_of(rounded, -1);
  return rounded < least ? cut - (u64{1} << 32) : cut;
}

// A lower logit is one that a caller has masked, and counts as -inf.
inline constexpr float kLeastLogit = -0x1p96F;

GRPOJIT_INLINE void write_index(char* address, Element element, int value) {
  if (element == Element::kI64) {
    *reinterpret_cast<i64*>(address) = value;
  } else {
    *reinterpret_cast<int*>(address) = value;
  }
}

GRPOJIT_INLINE char* list_element(const ListOutput& list, const Token& token, int place) {
  return list.field.rows.at(token.sequence, token.position) + place * list.field.stride;
}

// One thread calls it. Among the top log-probs, the drawn id's gets the same bits.
GRPOJIT_INLINE void publish_draw(const DrawArgs& args, const Token& token, int place,
                                 const RowStatistics& statistics) {
  write(args.outputs.logprobs, token, statistics.logprob);
  write(args.outputs.entropy, token, statistics.entropy);
  if (place >= 0 && place < args.samples.top_logprobs.width)
    *reinterpret_cast<float*>(list_element(args.samples.top_logprobs, token, place)) =
        statistics.logprob;
}

}  // namespace grpojit::kernel
