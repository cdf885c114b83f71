// The head's three products over the entries alone. They gather rows of the weight and of the
// hidden states, so they cost what the entries do, and every sum runs in a fixed order. The two
// gradients come after the GEMMs of the rows that are not sparse, and add to what those wrote.
#pragma once

#include "templates/device/team_algorithms.h"
#include "templates/head/sparse/dot.h"
#include "templates/head/sparse/row.h"

namespace grpojit::kernel {

GRPOJIT_KERNEL(dot_entry_logits, EntryArgs) {
  const EntryRow row(args, team.block() / kBlocksPerDotRow);
  if (args.reads_dense_rows && !row.is_sparse) return;
  const char* hidden = args.input.at(row.token.sequence, row.token.position);
#pragma unroll 1
  for (int entry = team.block() % kBlocksPerDotRow; entry < row.count; entry += kBlocksPerDotRow) {
    const float logit = dot_logit(team, hidden, args.input.element, args.weight, args.bias,
                                  row.column(entry), args.hidden);
    if (team.rank() == 0) row.logits[entry] = logit;
  }
}

struct ScaledRow {
  const char* row;
  float scale;
};

template <bool kWhole, typename Term>
GRPOJIT_INLINE void add_scaled_runs(int count, Term term, bool narrow, int column, int hidden,
                                    float (&sums)[kRun]) {
#pragma unroll(kWhole ? 4 : 1)
  for (int i = 0; i < count; ++i) {
    const ScaledRow each = term(i);
    float values[kRun];
    load_model_run<kWhole>(each.row, narrow, column, hidden, values);
#pragma unroll
    for (int j = 0; j < kRun; ++j) sums[j] = fma(values[j], each.scale, sums[j]);
  }
}

// Writes the sum of `term(0)` to `term(count - 1)`, rows of `source`, over this block's columns.
template <typename Term>
GRPOJIT_INLINE void write_sum_of_rows(const EntryArgs& args, Team team, const Field& source,
                                      int count, Term term, char* destination, Element element,
                                      bool add) {
  const int first = team.block() % ceil_div(args.hidden, kSparseBlockColumns) * kSparseBlockColumns;
  const int end = smaller(first + kSparseBlockColumns, args.hidden);
#pragma unroll 1
  for (int column = first + team.rank() * kRun; column < end; column += Team::kSize * kRun) {
    float sums[kRun] = {};
    if (add) load_run(destination, element, column, end - column, sums);
    if (holds_whole_runs(source, args.hidden)) {
      add_scaled_runs<true>(count, term, false, column, args.hidden, sums);
    } else {
      add_scaled_runs<false>(count, term, is_narrow(source.element), column, args.hidden, sums);
    }
    store_run(destination, element, column, end - column, sums);
  }
}

GRPOJIT_KERNEL(sparse_hidden_gradient, EntryArgs) {
  const EntryRow row(args, team.block() / ceil_div(args.hidden, kSparseBlockColumns));
  const auto term = [&](int entry) {
    return ScaledRow{args.weight.row(row.column(entry)), row.gradients[entry]};
  };
  if (!args.batch.coefficients[row.index].zero()) return;
  const int count = args.entries.ranges[row.index].has_sparse_gradient ? row.count : 0;
  write_sum_of_rows(args, team, args.weight, count, term,
                    args.grad_hidden.at(row.token.sequence, row.token.position),
                    args.grad_hidden.element, false);
}

// Gives each column room for its entries, wherever that falls. One thread takes one column.
GRPOJIT_KERNEL(reserve_columns, EntryArgs) {
  const int column = team.block() * Team::kSize + team.rank();
  if (column >= args.columns) return;
  int* counts = args.by_column.counts;
  const int count = counts[column];
  args.by_column.starts[column] = count == 0 ? 0 : atomic_add(counts + args.columns, count);
  // The next kernel counts them again as it places them.
  counts[column] = 0;
}

// One block takes one token.
GRPOJIT_KERNEL(place_by_column, EntryArgs) {
  const EntryRow row(args, team.block());
  if (!row.is_sparse) return;
  const EntriesByColumn& by_column = args.by_column;
#pragma unroll 1
  for (int entry = team.rank(); entry < row.count; entry += Team::kSize) {
    if (row.gradients[entry] == 0) continue;
    const int column = row.column(entry);
    by_column.items[by_column.starts[column] + atomic_add(by_column.counts + column, 1)] =
        static_cast<u64>(row.index) << 32 | bit_cast<u32>(row.gradients[entry]);
  }
}

GRPOJIT_INLINE float gradient_in(u64 item) { return bit_cast<float>(static_cast<u32>(item)); }

// Puts a column's entries in the order of their tokens, and sums them for the bias. One block takes
// one column.
GRPOJIT_KERNEL(sort_columns, EntryArgs) {
  const int count = args.by_column.counts[team.block()];
  u64* items = args.by_column.items + args.by_column.starts[team.block()];
  sort(team, items, count);
  if (args.grad_bias.data == nullptr) return;
  float sum = 0;
  for (int i = team.rank(); i < count; i += Team::kSize) sum += gradient_in(items[i]);
  sum = team.sum(sum);
  if (team.rank() != 0) return;
  float value[kRun];
  load_run(args.grad_bias.data, args.grad_bias.element, team.block(), 1, value);
  value[0] += sum;
  store_run(args.grad_bias.data, args.grad_bias.element, team.block(), 1, value);
}

GRPOJIT_KERNEL(sparse_weight_gradient, EntryArgs) {
  const int column = team.block() / ceil_div(args.hidden, kSparseBlockColumns);
  const int count = args.by_column.counts[column];
  if (count == 0) return;
  const u64* items = args.by_column.items + args.by_column.starts[column];
  const auto term = [&](int i) {
    const Token token = args.batch.tokens[items[i] >> 32];
    return ScaledRow{args.input.at(token.sequence, token.position), gradient_in(items[i])};
  };
  write_sum_of_rows(args, team, args.input, count, term, args.grad_weight.row(column),
                    args.grad_weight.element, true);
}

}  // namespace grpojit::kernel
