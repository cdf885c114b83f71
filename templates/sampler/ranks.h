// The order of a row's ids, and what the sampler's kernels publish.
#pragma once

#include "templates/head/tokens.h"
#include "templates/sampler/args.h"

namespace grpojit::kernel {

// A rank's upper half counts down through the floats, with -0 and 0 as one.
GRPOJIT_INLINE Rank rank_of(float y, int id) {
  const auto bits = bit_cast<u32>(y);
  return u64{bits >> 31 != 0 ? bits - 1 : bits ^ 0x7fffffffU} << 32 | static_cast<u32>(id);
}
GRPOJIT_INLINE int id_of(Rank rank) { return static_cast<int>(static_cast<u32>(rank)); }
GRPOJIT_INLINE float logit_of(Rank rank) {
  const auto key = static_cast<u32>(rank >> 32);
  return bit_cast<float>(key >> 31 != 0 ? key + 1 : key ^ 0x7fffffffU);
}

// A rank taken apart, so that a loop over logits can compare with it and need not build theirs.
struct Edge {
  float logit;
  u32 id;

  explicit Edge(Rank rank) : logit(logit_of(rank)), id(static_cast<u32>(rank)) {}

  // Whether that id's rank is at most this one.
  bool reaches(int other, float y) const {
    return y > logit || (y == logit && static_cast<u32>(other) <= id);
  }
};

// The cuts that keep the logits from `y` up, with it and without.
GRPOJIT_INLINE Rank cut_at(float y) { return rank_of(y, -1); }
GRPOJIT_INLINE Rank cut_above(float y) { return rank_of(y, 0) - 1; }

GRPOJIT_INLINE float power_of_two_below(float x) {
  return bit_cast<float>(bit_cast<u32>(x) & 0x7f800000U);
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
