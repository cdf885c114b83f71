// Between the fused route's first GEMM and its other two: packs the rows that have a gradient to
// the front, and makes each row of scores a known multiple of its logit gradient.
#pragma once

#include "templates/head/fused/score_rows.h"

namespace grpojit::kernel {

// A null source stands for zeros.
GRPOJIT_INLINE void write_scaled_row(const char* source, float scale, char* destination,
                                     Element element, int columns) {
#pragma unroll 2
  for (int column = static_cast<int>(threadIdx.x) * kRun; column < columns;
       column += spec::kThreads * kRun) {
    float values[kRun] = {};
    if (source != nullptr) load_run_as<BFloat16>(source, column, columns - column, values);
#pragma unroll
    for (float& value : values) value = fma(value, scale, 0.0F);
    store_run(destination, element, column, columns - column, values);
  }
}

// Since 0 * NaN is NaN, the weight gradient's GEMM needs zeros in the rows that it reads past the
// last.
GRPOJIT_INLINE bool is_padding_row(const ScoreRowArgs& args, int row) {
  const int count = args.rows.count();
  return args.pads && row >= count && row < args.rows.limit &&
         (args.pad_multiple == 0 || row < round_up(count, args.pad_multiple));
}

// A `source` below 0 stands for zeros. A source row that is left as padding is zeroed.
GRPOJIT_INLINE void move_scores(const ScoreRowArgs& args, int source, int row) {
  auto* __restrict from = reinterpret_cast<uint4*>(scores_of(args, larger(source, 0)));
  auto* __restrict to = reinterpret_cast<uint4*>(scores_of(args, row));
  const int packs = ceil_div(args.stored_columns, kRun);
  if (source >= 0) {
#pragma unroll 8
    for (int i = static_cast<int>(threadIdx.x); i < packs; i += spec::kThreads) to[i] = from[i];
    if (!is_padding_row(args, source)) return;
  }
  for (int i = static_cast<int>(threadIdx.x); i < packs; i += spec::kThreads)
    (source >= 0 ? from : to)[i] = {};
}

// Returns the factor that takes the row's scores to its logit gradient. Under an entropy gradient
// or a softcap there is none, and entries need one that cannot be 0.
// In those cases the row is rewritten, and its factor is 1.
GRPOJIT_INLINE float scale_scores(const ScoreRowArgs& args, Team team, int row, int index) {
  const RowGradient gradient = gradient_of(args, index);
  const float per_score = exp2(-gradient.log2_sum);
  const bool has_target = gradient.target < args.stored_columns;
  // Other shards can hold so much more than this one that the target's score would overflow.
  const bool rewrite = spec::kSoftcap || args.always_rewrites || gradient.linear != 0 ||
                       gradient.log2_sum > kMostLog2Sum;
  if (!rewrite) {
    if (!has_target) return gradient.constant * per_score;
    BFloat16* place = scores_of(args, row) + gradient.target;
    BFloat16 stored;
    if (args.sharded) {
      assign(stored, expm1(args.batch.statistics[index].logprob) / per_score);
      if (team.rank() == 0) *place = stored;
    } else {
      stored = *place;
    }
    // The target's score is the row's largest, so the factor also undoes its rounding.
    return to_float(stored) == 0 ? 0.0F : gradient.at_target / to_float(stored);
  }

  const float per_exponent = 1 / gradient.exponent;
  const auto with_cap = [&](float value, float log2_score) {
    return through_cap<spec::kSoftcap>(value, (log2_score + gradient.anchor) * per_exponent);
  };
  // The entropy's gradient magnifies a score's rounding, and the largest score matters most.
  const float best = args.best_others[index];
  BFloat16 stored_best;
  assign(stored_best, best);
  update_scores(args, row, [&](int /*column*/, float score) {
    if (score == to_float(stored_best)) score = best;
    float log2_score;
    asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(log2_score) : "f"(at_least(score, 0x1p-126F)));
    const float factor = fma(log2_score - gradient.log2_sum, gradient.linear, gradient.constant);
    return with_cap(score * per_score * factor, log2_score);
  });
  team.sync();
  if (team.rank() == 0 && has_target) {
    const float log2_target = args.batch.statistics[index].logprob / kLn2 + gradient.log2_sum;
    assign(scores_of(args, row)[gradient.target], with_cap(gradient.at_target, log2_target));
  }
  return 1;
}

// One block takes one row. To save launches it also writes the scaled hidden states that the weight
// gradient needs, zeroes the hidden gradient of one token that has none, and clears the split-K
// counters of the GEMM after it.
GRPOJIT_KERNEL(pack_rows, ScoreRowArgs) {
  const int row = team.block();
  if (row == 0) {
    for (int i = team.rank(); i < args.split.tiles * kSplitTileWarps; i += spec::kThreads)
      args.split.arrivals[i] = 0;
  }
  if (args.grad_hidden.data != nullptr && args.batch.coefficients[row].zero()) {
    const Token token = args.batch.tokens[row];
    write_scaled_row(nullptr, 0, args.grad_hidden.at(token.sequence, token.position),
                     args.grad_hidden.element, args.hidden);
  }
  const char* hidden = nullptr;
  float scale = 0;
  if (row < args.rows.count()) {
    const int index = args.rows.token(row);
    if (args.source_rows[row] != row) {
      move_scores(args, args.source_rows[row], row);
      team.sync();
    }
    scale = scale_scores(args, team, row, index);
    if (team.rank() == 0) args.row_scales[row] = scale;
    const Token token = args.batch.tokens[index];
    hidden = args.hidden_states.at(token.sequence, token.position);
  } else if (is_padding_row(args, row)) {
    // If the row has a gradient, another block is moving it, and zeroes it afterwards.
    const bool moves =
        row < args.chunk.count() && !args.batch.coefficients[args.chunk.token(row)].zero();
    if (!moves) move_scores(args, -1, row);
  } else {
    return;
  }
  if (args.inputs.data != nullptr)
    write_scaled_row(hidden, scale, args.inputs.row(row), Element::kBF16, args.hidden);
}

}  // namespace grpojit::kernel
