// A block's slice of one token's two rows of logits. Each thread meets the same columns in every
// sweep, so what it keeps in shared memory needs no barrier.
#pragma once

#include "templates/device/runs.h"
#include "templates/distill/row_team.h"
#include "templates/head/softmax.h"

namespace grpojit::kernel {

// Capped logits. Columns past the row's end are -inf.
struct PairRun {
  float y[kSides][kRun];
};

GRPOJIT_OUTLINE Run<float> load_capped_run(const char* row, Element element, int column, int count,
                                           float cap_scale) {
  Run<float> run;
  load_run(row, element, column, count, run.values);
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (cap_scale != 0) run.values[i] = capped<true>(run.values[i], {.cap_scale = cap_scale});
    if (i >= count) run.values[i] = -infinity();
  }
  return run;
}

GRPOJIT_INLINE char* row_in(const DivergenceArgs& args, const Field& field, int row,
                            const Token& token) {
  return args.is_chunk ? field.row(row) : field.at(token.sequence, token.position);
}

class RowPair {
 public:
  GRPOJIT_INLINE RowPair(const DivergenceArgs& args, Team team, int row, const Token& token)
      : args_(args),
        team_(team),
        rows_{row_in(args, args.sides[kStudent].logits, row, token),
              row_in(args, args.sides[kTeacher].logits, row, token)} {
    const int slice = round_up(ceil_div(args.columns, RowTeam::blocks()), 2 * kRun);
    begin_ = smaller(RowTeam::block() * slice, args.columns);
    end_ = smaller(begin_ + slice, args.columns);
  }

  int end() const { return end_; }

  // Calls `visit(column)` for the start of each of the thread's runs.
  template <typename Visit>
  GRPOJIT_INLINE void for_each_run(Visit visit) const {
#pragma unroll 1
    for (int column = first(); column < end_; column += kStride) visit(column);
  }

  // It fills the cache, and loads each run while it works on the one before.
  template <typename Visit>
  GRPOJIT_INLINE void first_sweep(Visit visit) const {
    PairRun next{};
    int step = -1;
#pragma unroll 1
    for (int column = first() - kStride; column < end_; column += kStride, ++step) {
      const PairRun run = next;
      if (column + kStride < end_) next = load(column + kStride);
      if (step < 0) continue;
      if (step < args_.cached_steps) keep(step, run);
      visit(run);
    }
  }

  template <typename Visit>
  GRPOJIT_INLINE void sweep(Visit visit) const {
    int step = 0;
    for_each_run([&](int column) {
      visit(column, step < args_.cached_steps ? kept(step) : load(column));
      ++step;
    });
  }

  float student_logit(int column) const { return load_side(kStudent, column, 1).values[0]; }

  // A cluster holds its multiprocessors while it computes. This keeps memory busy meanwhile.
  GRPOJIT_INLINE void prefetch([[maybe_unused]] int rows_ahead) const {
#if __CUDA_ARCH__ >= 900
    const int bytes = (end_ - begin_) / 4 * 16;
    if (team_.rank() != 0 || bytes == 0) return;
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      const i64 ahead = rows_ahead * args_.sides[side].logits.position_stride;
      bulk_prefetch(rows_[side] + ahead + begin_ * sizeof(float), bytes);
    }
#endif
  }

 private:
  static constexpr int kStride = Team::kSize * kRun;

  int first() const { return begin_ + team_.rank() * kRun; }

  GRPOJIT_INLINE Run<float> load_side(int side, int column, int count) const {
    const SideLogits& own = args_.sides[side];
    return load_capped_run(rows_[side], own.logits.element, column, count,
                           own.softcap ? own.transform.cap_scale : 0.0F);
  }

  GRPOJIT_INLINE PairRun load(int column) const {
    PairRun run;
    const bool has_cap = args_.sides[kStudent].softcap || args_.sides[kTeacher].softcap;
    // A chunk is fp32, and aligned.
    if (args_.is_chunk && !has_cap && column + kRun <= end_) {
#pragma unroll
      for (int side = 0; side < kSides; ++side)
        load_whole_run(reinterpret_cast<const float*>(rows_[side]) + column, run.y[side]);
      return run;
    }
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      const Run<float> loaded = load_side(side, column, end_ - column);
#pragma unroll
      for (int i = 0; i < kRun; ++i) run.y[side][i] = loaded.values[i];
    }
    return run;
  }

#ifdef __CUDA_ARCH__
  static_assert(kStride == kStepColumns && sizeof(PairRun) * Team::kSize == kCachedStepBytes);

  // Neighbouring threads have neighbouring places, so no banks conflict.
  GRPOJIT_INLINE float4& place(int step, int quarter) const {
    extern __shared__ float4 cache[];
    return cache[(step * 4 + quarter) * Team::kSize + team_.rank()];
  }
  GRPOJIT_INLINE void keep(int step, const PairRun& run) const {
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const float* y = run.y[quarter / 2] + quarter % 2 * 4;
      place(step, quarter) = {y[0], y[1], y[2], y[3]};
    }
  }
  GRPOJIT_INLINE PairRun kept(int step) const {
    const float4 a = place(step, 0), b = place(step, 1), c = place(step, 2), d = place(step, 3);
    return {{{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}, {c.x, c.y, c.z, c.w, d.x, d.y, d.z, d.w}}};
  }
#else
  // The CPU caches no steps.
  static void keep(int /*step*/, const PairRun& /*run*/) {}
  static PairRun kept(int /*step*/) { return {}; }
#endif

  const DivergenceArgs& args_;
  Team team_;
  const char* rows_[kSides];
  int begin_;
  int end_;
};

}  // namespace grpojit::kernel
