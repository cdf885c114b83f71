// How the entry kernels see one row: its lists of ids, and its entries.
#pragma once

#include "templates/device/team.h"
#include "templates/head/abi/entries.h"
#include "templates/head/softmax.h"
#include "templates/head/tokens.h"

namespace grpojit::kernel {

// Where one token's list lies in any tensor that is shaped like the ids.
struct TokenList {
  Token token;
  int first;   // Along the tensor's last axis.
  int length;  // With any padding.
  int before;  // How many ids the tokens before this one have.

  TokenList(const IdLists& lists, int index, const Token& of_token)
      : token(of_token), first(0), length(lists.width), before(0) {
    if (lists.offsets.data == nullptr) {
      before = index * lists.width;
      return;
    }
    const auto offset = [&](int i) {
      return static_cast<int>(read_index(lists.offsets.row(i), lists.offsets.element));
    };
    first = before = offset(index);
    length = offset(index + 1) - first;
  }

  char* at(const ListField& field, int k) const {
    return field.rows.at(token.sequence, token.position) + (first + k) * field.stride;
  }
  // Negative at padding.
  i64 id(const IdLists& lists, int k) const {
    return read_index(at(lists.ids, k), lists.ids.rows.element);
  }
};

constexpr u32 entry_key(int column, bool in_support) {
  return static_cast<u32>(column) * 2 + (in_support ? 0 : 1);
}

struct EntryRow {
  int index;  // Of the token.
  Token token;
  Transform transform;
  int count;
  bool over_support;  // Otherwise its log-probs are over the whole vocabulary.
  bool is_sparse;
  const u32* keys;
  float* logits;
  float* gradients;

  EntryRow(const EntryArgs& args, int token_index)
      : index(token_index),
        token(args.batch.tokens[index]),
        transform(row_transform(args.transform, token)),
        count(args.entries.ranges[index].count),
        over_support(args.has_support && !args.entries.is_whole[index]),
        is_sparse(args.entries.ranges[index].is_sparse),
        keys(args.entries.keys + args.entries.ranges[index].begin),
        logits(args.entries.logits + args.entries.ranges[index].begin),
        gradients(args.entries.gradients + args.entries.ranges[index].begin) {}

  int column(int entry) const { return static_cast<int>(keys[entry] / 2); }
  bool in_support(int entry) const { return keys[entry] % 2 == 0; }
  float capped_logit(const EntryArgs& args, int entry) const {
    return args.softcap ? capped<true>(logits[entry], transform) : logits[entry];
  }
  // The column must be one of the row's.
  int find(int wanted) const {
    return partition_point(count, [&](int entry) { return column(entry) >= wanted; });
  }

  // An entry's log-prob over the whole vocabulary.
  float dense_logprob(const EntryArgs& args, int entry) const {
    return logprob_under(args, entry, args.dense_statistics[index], args.scaled_anchors);
  }
  // The same under the call's own normalisation.
  float logprob(const EntryArgs& args, int entry) const {
    if (!over_support) return dense_logprob(args, entry);
    return logprob_under(args, entry, args.batch.statistics[index], false);
  }

 private:
  float logprob_under(const EntryArgs& args, int entry, const RowStatistics& statistics,
                      bool scaled_anchor) const {
    // The target's own is exact however near 0 it is.
    if (column(entry) == token.target) return statistics.logprob;
    const float y = capped_logit(args, entry);
    const float exponent = scaled_anchor ? fma(y, transform.exponent, -statistics.anchor)
                                         : (y - statistics.anchor) * transform.exponent;
    return (exponent - statistics.log2_sum) * kLn2;
  }
};

// The token of a block's row, or -1 if it has none. Without a list, every token has a row.
GRPOJIT_INLINE int token_of_row(const EntryArgs& args, int row) {
  if (args.rows.tokens == nullptr) return row;
  return row < args.rows.count() ? args.rows.token(row) : -1;
}

// A row of `args.input`, which is laid out like the batch unless the rows are listed.
GRPOJIT_INLINE char* input_row(const EntryArgs& args, int row, const Token& token) {
  return args.rows.tokens != nullptr ? args.input.row(row)
                                     : args.input.at(token.sequence, token.position);
}

}  // namespace grpojit::kernel
