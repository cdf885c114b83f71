// The first kernel of every call: checks the ids and offsets, and lists the live tokens. Each
// block writes its own range of tokens, and counts those before it again rather than wait for
// another block. The last has seen them all, so it writes the summary.
#pragma once

#include "templates/device/team.h"
#include "templates/head/abi/rows.h"
#include "templates/head/tokens.h"

namespace grpojit::kernel {

GRPOJIT_INLINE int sequence_offset(const PrepareArgs& args, int sequence) {
  if (args.offsets.data == nullptr) return sequence * args.positions;
  return static_cast<int>(read_index(args.offsets.row(sequence), args.offsets.element));
}

inline i64 check_offsets(const PrepareArgs& args, Team team) {
  if (args.offsets.data == nullptr) return 0;
  const int sequences = args.batch.sequence_count;
  const int bad = first_bad_offset(team, args.offsets, sequences, args.batch.token_count);
  if (bad != kNoPosition) return status_word(Fault::kSequenceOffsets, bad);
  int too_long = kNoPosition;
#pragma unroll 1
  for (int i = team.rank(); i < sequences; i += Team::kSize) {
    const int length = sequence_offset(args, i + 1) - sequence_offset(args, i);
    if (length > args.positions) too_long = smaller(too_long, i);
  }
  too_long = team.minimum(too_long);
  return too_long == kNoPosition ? 0 : status_word(Fault::kSequenceLength, too_long);
}

// Packed per-token tensors have no sequence stride, so this addresses them without a search.
GRPOJIT_INLINE Token place_of(const PrepareArgs& args, int index) {
  if (args.offsets.data != nullptr) return {kMasked, 0, index};
  const auto sequence =
      static_cast<int>(static_cast<u32>(index) / static_cast<u32>(args.positions));
  return {kMasked, sequence, index - sequence * args.positions};
}

template <typename T, int kCount>
GRPOJIT_INLINE void read_all(const char* const (&addresses)[kCount], i64 (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = read<T>(addresses[i]);
}

// Reads the elements' bits as integers. All the loads are issued before one is used.
template <bool kMayBeNarrow, int kCount>
GRPOJIT_INLINE void read_bits(const Field& field, const Token (&tokens)[kCount],
                              i64 (&values)[kCount]) {
  const char* addresses[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) addresses[i] = field.at(tokens[i].sequence, tokens[i].position);
  const int bytes = element_bytes(field.element);
  if (kMayBeNarrow && bytes == 1) return read_all<unsigned char>(addresses, values);
  if (kMayBeNarrow && bytes == 2) return read_all<u16>(addresses, values);
  if (bytes == 8) return read_all<i64>(addresses, values);
  read_all<int>(addresses, values);
}

// One bit for each token whose element is not zero.
template <int kCount>
GRPOJIT_INLINE u32 nonzero_bits(const Field& field, const Token (&tokens)[kCount]) {
  i64 values[kCount];
  read_bits<true>(field, tokens, values);
  // Shifting out the sign makes a float's -0 zero.
  const int shift = field.element <= Element::kF64 ? 65 - 8 * element_bytes(field.element) : 0;
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) bits |= u32{static_cast<u64>(values[i]) << shift != 0} << i;
  return bits;
}

GRPOJIT_INLINE int sequence_holding(const PrepareArgs& args, int index) {
  return partition_point(args.batch.sequence_count - 1,
                         [&](int i) { return sequence_offset(args, i + 1) > index; });
}

// Unlike the other tensors here, it may have one value for each packed sequence.
GRPOJIT_OUTLINE float temperature_of(const PrepareArgs& args, Token token) {
  if (args.offsets.data != nullptr && args.temperature.sequence_stride != 0)
    token.sequence = sequence_holding(args, token.position);
  return read_or(args.temperature, token, 1);
}

// The target of a live token whose id or temperature is out of range.
inline constexpr int kRefused = -2;

GRPOJIT_INLINE bool is_usable_temperature(float temperature) {
  return temperature >= kLeastTemperature && temperature <= kMostTemperature;
}

// Sets each token's target to its id, kMasked or kRefused.
template <int kCount>
GRPOJIT_INLINE void classify(const PrepareArgs& args, bool offsets_ok, Token (&tokens)[kCount]) {
  i64 ids[kCount] = {};
  if (args.token_ids.data != nullptr) read_bits<false>(args.token_ids, tokens, ids);
  const Upstream& upstream = args.upstream;
  u32 wanted = upstream.logprobs.data == nullptr && upstream.entropy.data == nullptr ? ~0U : 0U;
#pragma unroll 1
  for (int which = 0; which < 3; ++which) {
    const Field& field =
        which == 2 ? args.mask : (which == 0 ? upstream.logprobs : upstream.entropy);
    if (field.data == nullptr) continue;
    const u32 bits = nonzero_bits(field, tokens);
    wanted = which == 2 ? wanted & bits : wanted | bits;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const bool valid = offsets_ok && ids[i] >= 0 && ids[i] < args.vocab &&
                       (args.temperature.data == nullptr ||
                        is_usable_temperature(temperature_of(args, tokens[i])));
    if ((wanted >> i & 1) != 0) tokens[i].target = valid ? static_cast<int>(ids[i]) : kRefused;
  }
}

inline int count_live_before(const PrepareArgs& args, Team team, int end, bool offsets_ok,
                             int& first_refused) {
  constexpr int kAtOnce = 4;
  int live = 0;
#pragma unroll 1
  for (int first = team.rank(); first < end; first += kAtOnce * Team::kSize) {
    Token tokens[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      tokens[i] = place_of(args, smaller(first + i * Team::kSize, end - 1));
    classify(args, offsets_ok, tokens);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int index = first + i * Team::kSize;
      if (index < end && tokens[i].target >= 0) ++live;
      if (index < end && tokens[i].target == kRefused)
        first_refused = smaller(first_refused, index);
    }
  }
  return team.sum(live);
}

// `slot` is how many live tokens come before this one.
GRPOJIT_INLINE void record_token(const PrepareArgs& args, int index, Token token, int slot,
                                 bool offsets_ok) {
  const Batch& batch = args.batch;
  if (args.offsets.data != nullptr) token.sequence = sequence_holding(args, index);
  // Empty sequences start where the next one does.
#pragma unroll 1
  for (int i = token.sequence; offsets_ok && i >= 0 && sequence_offset(args, i) == index; --i) {
    batch.sequence_starts[i] = slot;
  }
  if (token.target >= 0) {
    batch.live[slot] = index;
    if (args.temperature.data != nullptr)
      token.inverse_temperature = 1 / temperature_of(args, token);
    token.target -= args.first_id;
    if (token.target < 0 || token.target >= args.columns) token.target = kForeign;
  } else {
    const float output = token.target == kRefused ? not_a_number() : 0.0F;
    write(args.outputs.logprobs, token, output);
    write(args.outputs.entropy, token, output);
    token.inverse_temperature += output;
    token.target = kMasked;
  }
  batch.tokens[index] = token;
  batch.coefficients[index] = {};
}

GRPOJIT_KERNEL(prepare_batch, PrepareArgs) {
  const Batch& batch = args.batch;
  i64 status = check_offsets(args, team);
  const bool offsets_ok = status == 0;
  const int begin = team.block() * args.tokens_per_block;
  const int end = smaller(begin + args.tokens_per_block, batch.token_count);
  int first_refused = kNoPosition;
  int live = begin == 0 ? 0 : count_live_before(args, team, begin, offsets_ok, first_refused);

#pragma unroll 1
  for (int base = begin; base < end; base += Team::kSize) {
    const int index = base + team.rank();
    Token token[1] = {place_of(args, smaller(index, end - 1))};
    classify(args, offsets_ok, token);
    int live_in_pass = 0;
    const int slot =
        live + team.exclusive_sum(index < end && token[0].target >= 0 ? 1 : 0, live_in_pass);
    live += live_in_pass;
    if (index >= end) continue;
    if (token[0].target == kRefused) first_refused = smaller(first_refused, index);
    record_token(args, index, token[0], slot, offsets_ok);
  }
  if (end < batch.token_count) return;

#pragma unroll 1
  for (int i = team.rank(); i <= batch.sequence_count; i += Team::kSize) {
    if (!offsets_ok || sequence_offset(args, i) == end) batch.sequence_starts[i] = live;
  }
  first_refused = team.minimum(first_refused);
  if (team.rank() != 0) return;
  if (offsets_ok && first_refused != kNoPosition) {
    const bool usable = is_usable_temperature(temperature_of(args, place_of(args, first_refused)));
    status = status_word(usable ? Fault::kTokenId : Fault::kTemperature, first_refused);
  }
  *batch.summary = {status, {0, live}, {0, 0}, -infinity(), live, {1, 0, 1}};
  if (args.status != nullptr) *args.status = status;
}

}  // namespace grpojit::kernel
