// Turns each token's lists of ids into its entries, and reads their logits where those exist.
#pragma once

#include "templates/device/team_algorithms.h"
#include "templates/head/sparse/row.h"

namespace grpojit::kernel {

GRPOJIT_INLINE void report_fault(const EntryArgs& args, Fault fault, int position) {
  report_fault(&args.batch.summary->status, fault, position);
  report_fault(args.status, fault, position);
}

// One block. Offsets that did not rise would let rows overwrite each other's entries.
GRPOJIT_KERNEL(check_list_offsets, EntryArgs) {
  const auto check = [&](const IdLists& lists, Fault fault) {
    if (lists.offsets.data == nullptr) return true;
    const int bad = first_bad_offset(team, lists.offsets, args.batch.token_count, lists.width,
                                     /*may_end_early=*/true);
    if (bad != kNoPosition && team.rank() == 0) report_fault(args, fault, bad);
    return bad == kNoPosition;
  };
  const bool support_ok = check(args.support, Fault::kSupportOffsets);
  const bool scored_ok = check(args.scored, Fault::kScoreOffsets);
  if (team.rank() == 0) *args.entries.offsets_ok = support_ok && scored_ok ? 1 : 0;
}

GRPOJIT_INLINE bool offsets_are_ok(const EntryArgs& args) {
  const bool flat = args.support.offsets.data != nullptr || args.scored.offsets.data != nullptr;
  return !flat || *args.entries.offsets_ok != 0;
}

// One block takes one token.
GRPOJIT_KERNEL(list_entries, EntryArgs) {
  GRPOJIT_TEAM_SHARED int listed;
  const int index = team.block();
  const Token token = args.batch.tokens[index];
  // A sparse row may never get these, and the shards merge them all the same.
  if (args.has_support && team.rank() == 0) args.dense_statistics[index] = {};
  if (token.target == kMasked || !offsets_are_ok(args)) {
    if (team.rank() != 0) return;
    args.entries.ranges[index] = {.bad_support = token.target != kMasked};
    args.entries.is_whole[index] = false;
    return;
  }
  TokenList support(args.support, index, token);
  int marks = 0;
#pragma unroll 1
  for (int k = team.rank(); k < support.length; k += Team::kSize)
    marks |= support.id(args.support, k) == kWholeVocabulary ? 1 : 0;
  const bool is_whole = args.has_support && team.sum(marks) != 0;
  if (is_whole) support.length = 0;
  const TokenList scored(args.scored, index, token);
  const int begin = index + support.before + scored.before;
  u32* keys = args.entries.keys + begin;
  if (team.rank() == 0) {
    listed = token.target == kForeign ? 0 : 1;
    keys[0] = entry_key(token.target, true);
  }
  team.sync();

  // The keys land in any order, which the sort then undoes.
  const auto add = [&](const TokenList& list, const IdLists& lists, Fault fault) {
    int bad = 0;
#pragma unroll 1
    for (int k = team.rank(); k < list.length; k += Team::kSize) {
      const i64 id = list.id(lists, k);
      if (id >= args.vocab) bad = 1;
      if (id < args.first_id || id >= args.first_id + args.columns) continue;
      keys[atomic_add(&listed, 1)] =
          entry_key(static_cast<int>(id) - args.first_id, fault == Fault::kSupportId);
    }
    if (bad != 0) report_fault(args, fault, index);
    return bad;
  };
  add(scored, args.scored, Fault::kScoreId);
  const bool bad_support = team.sum(add(support, args.support, Fault::kSupportId)) != 0;
  sort(team, keys, listed);

  // Of a column's keys the first stays, which is the support's if it has one.
  u32 key = 0;
  const auto is_first = [&](int i) {
    key = keys[i];
    return i == 0 || key / 2 != keys[i - 1] / 2;
  };
  const int count = enumerate(team, 0, listed, is_first, [&](int i, bool first, int place) {
    if (first && place != i) keys[place] = key;
  });
  if (team.rank() != 0) return;
  args.entries.is_whole[index] = is_whole;
  args.entries.ranges[index] = {.begin = begin,
                                .count = count,
                                .bad_support = bad_support,
                                .is_sparse = !is_whole && larger(count, 1) <= args.sparse_entries};
}

// One block takes one row of logits.
GRPOJIT_KERNEL(read_entry_logits, EntryArgs) {
  const int index = token_of_row(args, team.block());
  if (index < 0) return;
  const EntryRow row(args, index);
  if (row.is_sparse) return;
  const char* logits = input_row(args, team.block(), row.token);
  const Element element = args.input.element;
#pragma unroll 1
  for (int entry = team.rank(); entry < row.count; entry += Team::kSize)
    row.logits[entry] =
        read_float(logits + i64{row.column(entry)} * element_bytes(element), element);
}

}  // namespace grpojit::kernel
