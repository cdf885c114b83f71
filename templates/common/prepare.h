// The first kernel of every call: checks the ids and offsets, and lists the live tokens.
#pragma once

#include "templates/common/fields.h"
#include "templates/common/team.h"

namespace grpojit::kernel {

// A thread takes this many neighbouring tokens, and issues all their loads before it uses one.
inline constexpr int kTokenRun = 4;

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
  for (int i = team.rank(); i < sequences; i += Team::kSize) {
    const int length = sequence_offset(args, i + 1) - sequence_offset(args, i);
    if (length > args.positions) too_long = smaller(too_long, i);
  }
  too_long = team.reduce(too_long, [](int a, int b) { return smaller(a, b); });
  return too_long == kNoPosition ? 0 : status_word(Fault::kSequenceLength, too_long);
}

// The first index in [0, count) for which `reached` holds, or count.
template <typename Predicate>
GRPOJIT_INLINE int partition_point(int count, Predicate reached) {
  int low = 0;
  while (low < count) {
    const int middle = low + (count - low) / 2;
    if (reached(middle)) {
      count = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// A run that passes the end of the batch repeats its last token.
GRPOJIT_INLINE void locate_run(const PrepareArgs& args, int first, Token (&run)[kTokenRun]) {
  const int last = args.batch.token_count - 1;
  int index = smaller(first, last);
  const bool packed = args.offsets.data != nullptr;
  const auto ends_after = [&](int sequence) { return sequence_offset(args, sequence + 1) > index; };
  const int last_sequence = args.batch.sequence_count - 1;
  int sequence = packed ? partition_point(last_sequence, ends_after) : index / args.positions;
#pragma unroll
  for (int i = 0; i < kTokenRun; ++i) {
    index = smaller(first + i, last);
#pragma unroll 1
    while (sequence < last_sequence && !ends_after(sequence)) ++sequence;
    run[i] = {kMasked, sequence, packed ? index : index - sequence * args.positions};
  }
}

template <typename T>
GRPOJIT_INLINE void read_run_as(const Field& field, const Token (&run)[kTokenRun],
                                i64 (&values)[kTokenRun]) {
#pragma unroll
  for (int i = 0; i < kTokenRun; ++i) {
    values[i] = read<T>(field.at(run[i].sequence, run[i].position));
  }
}

// Reads the elements' bits, sign-extended.
GRPOJIT_INLINE void read_run(const Field& field, const Token (&run)[kTokenRun],
                             i64 (&values)[kTokenRun]) {
  const int bytes = element_bytes(field.element);
  if (bytes == 8) return read_run_as<i64>(field, run, values);
  if (bytes == 4) return read_run_as<int>(field, run, values);
  if (bytes == 2) return read_run_as<short>(field, run, values);
  read_run_as<signed char>(field, run, values);
}

// One bit for each token of the run whose element is not zero.
GRPOJIT_INLINE u32 nonzero_in_run(const Field& field, const Token (&run)[kTokenRun]) {
  if (field.data == nullptr) return 0;
  i64 values[kTokenRun];
  read_run(field, run, values);
  // Shifting out the sign makes a float's -0 zero.
  const int shift = field.element <= Element::kF64 ? 65 - 8 * element_bytes(field.element) : 0;
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < kTokenRun; ++i) bits |= u32{static_cast<u64>(values[i]) << shift != 0} << i;
  return bits;
}

GRPOJIT_INLINE u32 wanted_in_run(const PrepareArgs& args, const Token (&run)[kTokenRun]) {
  u32 wanted = args.mask.data == nullptr ? ~0U : nonzero_in_run(args.mask, run);
  if (args.upstream.logprobs.data != nullptr || args.upstream.entropy.data != nullptr) {
    wanted &= nonzero_in_run(args.upstream.logprobs, run) | nonzero_in_run(args.upstream.entropy, run);
  }
  return wanted;
}

// Packs whole sequences into chunks, greedily.
inline void cut_chunks(const PrepareArgs& args) {
  const int* starts = args.batch.sequence_starts;
  int begin = 0;
  args.chunk_starts[0] = 0;
  for (int chunk = 1; chunk <= args.chunk_count; ++chunk) {
    const auto too_far = [&](int i) { return starts[i] - begin > args.chunk_rows; };
    begin = starts[partition_point(args.batch.sequence_count + 1, too_far) - 1];
    args.chunk_starts[chunk] = begin;
  }
}

GRPOJIT_KERNEL(prepare_batch, PrepareArgs) {
  const Batch& batch = args.batch;
  i64 status = check_offsets(args, team);
  const bool offsets_ok = status == 0;
  int first_bad_id = kNoPosition;
  int live_count = 0;

  for (int base = 0; base < batch.token_count; base += Team::kSize * kTokenRun) {
    const int first = base + team.rank() * kTokenRun;
    Token run[kTokenRun];
    locate_run(args, first, run);
    i64 ids[kTokenRun];
    read_run(args.token_ids, run, ids);
    const u32 wanted = wanted_in_run(args, run);

    int live_in_run = 0;
#pragma unroll
    for (int i = 0; i < kTokenRun; ++i) {
      if (first + i >= batch.token_count || (wanted >> i & 1) == 0) continue;
      if (offsets_ok && ids[i] >= 0 && ids[i] < args.vocab) {
        run[i].target = static_cast<int>(ids[i]);
        ++live_in_run;
      } else {
        first_bad_id = smaller(first_bad_id, first + i);
      }
    }
    int live_in_pass = 0;
    int slot = live_count + team.exclusive_sum(live_in_run, live_in_pass);
    live_count += live_in_pass;

#pragma unroll
    for (int i = 0; i < kTokenRun; ++i) {
      const int index = first + i;
      if (index >= batch.token_count) continue;
      batch.tokens[index] = run[i];
      batch.coefficients[index] = {};
      if (run[i].target != kMasked) {
        batch.live[slot++] = index;
      } else {
        const float output = (wanted >> i & 1) != 0 ? not_a_number() : 0.0F;
        write(args.outputs.logprobs, run[i], output);
        write(args.outputs.entropy, run[i], output);
      }
    }
  }

  first_bad_id = team.reduce(first_bad_id, [](int a, int b) { return smaller(a, b); });
  if (offsets_ok && first_bad_id != kNoPosition) status = status_word(Fault::kTokenId, first_bad_id);

  const bool all_live = live_count == batch.token_count && offsets_ok;
  for (int sequence = team.rank(); sequence <= batch.sequence_count; sequence += Team::kSize) {
    const int offset = sequence_offset(args, sequence);
    batch.sequence_starts[sequence] =
        all_live ? offset
                 : partition_point(live_count, [&](int i) { return batch.live[i] >= offset; });
  }
  team.sync();
  if (team.rank() != 0) return;
  *batch.summary = {status, {0, live_count}, {0, 0}, -infinity(), live_count, {1, 0, 1}};
  if (args.status != nullptr) *args.status = status;
  if (args.chunk_starts != nullptr) cut_chunks(args);
}

}  // namespace grpojit::kernel
