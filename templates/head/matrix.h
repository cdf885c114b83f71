// Kernels that gather, scatter, convert, clear and sum matrix rows. One block takes one row.
#pragma once

#include "templates/device/runs.h"
#include "templates/device/team.h"
#include "templates/head/abi/matrix.h"
#include "templates/head/tokens.h"

namespace grpojit::kernel {

// A null source stands for zeros.
GRPOJIT_INLINE void copy_row(const MatrixArgs& args, Team team, const char* source,
                             char* destination, float scale, bool add = false) {
#pragma unroll 1
  for (int column = team.rank() * kRun; column < args.columns; column += Team::kSize * kRun) {
    const int count = args.columns - column;
    float values[kRun] = {};
    float base[kRun] = {};
    if (source != nullptr) load_run(source, args.source.element, column, count, values);
    if (add) load_run_as<float>(destination, column, count, base);
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = fma(values[i], scale, base[i]);
    store_run(destination, args.destination.element, column, count, values);
  }
}

GRPOJIT_INLINE char* row_of_token(const MatrixArgs& args, const Field& field, int index) {
  const Token token = args.batch.tokens[index];
  return field.at(token.sequence, token.position);
}

GRPOJIT_INLINE float scale_of_row(const MatrixArgs& args, int row) {
  if (args.row_scales == nullptr) return 1;
  return args.row_scales[row] / (args.common_scale == nullptr ? 1.0F : *args.common_scale);
}

GRPOJIT_INLINE bool is_padding(const MatrixArgs& args, int row) {
  const int count = args.rows.count();
  return row >= count && (args.pad_multiple == 0 || row < round_up(count, args.pad_multiple));
}

// The listed tokens' rows, into a matrix.
GRPOJIT_KERNEL(gather_rows, MatrixArgs) {
  const int row = team.block();
  const bool listed = row < args.rows.count();
  if (!listed && !is_padding(args, row)) return;
  const char* source = listed ? row_of_token(args, args.source, args.rows.token(row)) : nullptr;
  copy_row(args, team, source, args.destination.row(row), listed ? scale_of_row(args, row) : 0.0F);
}

// A matrix, into the listed tokens' rows.
GRPOJIT_KERNEL(scatter_rows, MatrixArgs) {
  const int row = team.block();
  if (row >= args.rows.count()) return;
  char* destination = row_of_token(args, args.destination, args.rows.token(row));
  copy_row(args, team, args.source.row(row), destination, scale_of_row(args, row));
}

// A matrix with a row for every token, or zeros if there is none, into the tokens' rows.
GRPOJIT_KERNEL(spread_rows, MatrixArgs) {
  const char* source = args.source.data == nullptr ? nullptr : args.source.row(team.block());
  copy_row(args, team, source, row_of_token(args, args.destination, team.block()), 1);
}

// The same, times each token's coefficient.
GRPOJIT_KERNEL(scale_by_upstream, MatrixArgs) {
  const float upstream = args.batch.coefficients[team.block()].logprob;
  copy_row(args, team, upstream == 0 ? nullptr : args.source.row(team.block()),
           row_of_token(args, args.destination, team.block()), upstream);
}

// One matrix into another, or zeros if there is no source.
GRPOJIT_KERNEL(convert_rows, MatrixArgs) {
  const char* source = args.source.data == nullptr ? nullptr : args.source.row(team.block());
  copy_row(args, team, source, args.destination.row(team.block()), 1, args.add);
}

GRPOJIT_KERNEL(clear_padding_rows, MatrixArgs) {
  if (!is_padding(args, team.block())) return;
  copy_row(args, team, nullptr, args.destination.row(team.block()), 0);
}

// The rows of the tokens that no product will write.
GRPOJIT_KERNEL(clear_inactive_rows, MatrixArgs) {
  if (!args.batch.coefficients[team.block()].zero()) return;
  copy_row(args, team, nullptr, row_of_token(args, args.destination, team.block()), 0);
}

// Fills a selection's holes, in a workspace matrix: its rows are aligned and padded.
GRPOJIT_KERNEL(move_rows, MatrixArgs) {
  const int row = team.block();
  if (row >= args.rows.count() || args.source_rows[row] == row) return;
  using Pack = Run<u16>;
  const auto* __restrict source =
      reinterpret_cast<const Pack*>(args.destination.row(args.source_rows[row]));
  auto* __restrict destination = reinterpret_cast<Pack*>(args.destination.row(row));
  const int packs = ceil_div(args.columns, 16 / element_bytes(args.destination.element));
#pragma unroll 8
  for (int pack = team.rank(); pack < packs; pack += Team::kSize) destination[pack] = source[pack];
}

// The scaled sum of the listed rows, in fp32. One block takes kColumnSumWidth columns.
GRPOJIT_KERNEL(sum_columns, MatrixArgs) {
  constexpr int kRuns = kColumnSumWidth / kRun;
  constexpr int kRowGroups = ceil_div(Team::kSize, kRuns);
  GRPOJIT_TEAM_SHARED float sums[kRowGroups][kColumnSumWidth];
  const int first = team.block() * kColumnSumWidth;
  const int count = args.rows.count();
  const int group = team.rank() / kRuns;

  for (int run = team.rank() % kRuns; run < kRuns; run += Team::kSize) {
    const int column = first + run * kRun;
    float totals[kRun] = {};
#pragma unroll 2
    for (int row = group; row < count; row += kRowGroups) {
      float values[kRun];
      load_run(args.source.row(row), args.source.element, column, args.columns - column, values);
      const float scale = scale_of_row(args, row);
#pragma unroll
      for (int i = 0; i < kRun; ++i) totals[i] = fma(values[i], scale, totals[i]);
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) sums[group][run * kRun + i] = totals[i];
  }
  team.sync();

  auto* destination = reinterpret_cast<float*>(args.destination.data) + first;
  for (int i = team.rank(); i < smaller(kColumnSumWidth, args.columns - first); i += Team::kSize) {
    float total = args.add ? destination[i] : 0.0F;
    for (const auto& of_group : sums) total += of_group[i];
    destination[i] = total;
  }
}

}  // namespace grpojit::kernel
