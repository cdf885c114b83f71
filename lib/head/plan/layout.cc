#include "lib/head/plan/layout.h"

#include "lib/head/tolerance/staircase_room.h"

namespace grpojit::head {
namespace {

using op::Arena;

// Room for a sequence a token, so that a plan takes any split of its tokens.
int64_t sequence_slots(const Shape& shape) { return std::max(shape.sequences, shape.tokens) + 1; }

abi::Batch take_batch(Arena& arena, const Problem& problem, const Shape& shape) {
  return {.summary = arena.take<abi::Summary>(1),
          .tokens = arena.take<abi::Token>(shape.tokens),
          .live = arena.take<int>(shape.tokens),
          .sequence_starts = arena.take<int>(sequence_slots(shape)),
          .statistics = arena.take<abi::RowStatistics>(shape.tokens),
          .coefficients = arena.take<abi::Coefficients>(shape.tokens),
          .terms = arena.take<abi::Terms>(problem.is_loss() ? shape.tokens : 0),
          .sampler_terms = arena.take<abi::SamplerTerms>(problem.is_loss() ? shape.tokens : 0),
          .token_count = shape.tokens,
          .sequence_count = shape.sequences};
}

void take_entries(Arena& arena, const Problem& problem, const Shape& shape, Tables& tables) {
  const int64_t most = int64_t{shape.tokens} + shape.support_ids + shape.score_ids;
  tables.entries = {
      .offsets_ok = arena.take<int>(1),
      .ranges = arena.take<abi::EntryRange>(shape.tokens),
      .is_whole = arena.take<bool>(shape.tokens),
      .keys = arena.take<abi::u32>(most),
      .logits = arena.take<float>(most),
      .gradients = arena.take<float>(problem.has_gradient() ? most : 0),
      .score_order = arena.take<abi::u64>(problem.has_gradient() ? shape.score_ids : 0)};
  if (problem.support) tables.dense_statistics = arena.take<abi::RowStatistics>(shape.tokens);
  if (problem.scored && problem.sharded) tables.score_sums = arena.take<float>(shape.score_ids);
  if (!problem.may_have_sparse_rows()) return;
  tables.dense_rows = arena.take<int>(shape.tokens);
  if (!problem.grad_weight && !problem.grad_bias) return;
  tables.entries_by_column = {.counts = arena.take<int>(problem.vocab + 1),
                              .starts = arena.take<int>(problem.vocab),
                              .items = arena.take<abi::u64>(most)};
}

op::Region take_hidden_sums(Arena& arena, const Problem& problem, int rows) {
  return problem.grad_input ? arena.matrix(rows, problem.hidden, DType::kFloat32) : op::Region{};
}

op::Region take_weight_sums(Arena& arena, const Problem& problem, int rows) {
  if (!problem.grad_weight || problem.grad_weight_fp32) return {};
  return arena.matrix(rows, problem.hidden, DType::kFloat32);
}

SlabLayout lay_out_slab(const Problem& problem, const Target& target, const Shape& shape,
                        const Schedule& schedule, Arena& arena) {
  const int rows = schedule.slab_rows;
  const bool wgmma = uses_wgmma(dense_route(problem, target, schedule.route));
  const DType operand = operand_dtype(problem, target);
  SlabLayout slab{.inputs = arena.matrix(rows, problem.hidden, operand)};
  if (problem.grad_weight && normalises_rows(problem, target))
    slab.scaled_inputs = arena.matrix(rows, problem.hidden, operand);
  slab.scores =
      arena.matrix(rows, schedule.slab_columns, wgmma ? DType::kBFloat16 : DType::kFloat32);
  if (wgmma) slab.row_gradients = arena.array<abi::RowGradient>(rows);
  // Where there are weight sums, the two gradients have a sweep each.
  const int64_t before_sums = arena.mark();
  slab.hidden_sums = take_hidden_sums(arena, problem, rows);
  arena.rewind(before_sums);
  if (rows < shape.tokens)
    slab.weight_sums = take_weight_sums(arena, problem, schedule.slab_columns);
  return slab;
}

}  // namespace

Tables take_tables(const Problem& problem, const Target& target, const Shape& shape,
                   const Schedule& schedule, Arena& workspace, Arena& saved) {
  const int64_t tokens = shape.tokens;
  Arena& lasting = problem.saved ? saved : workspace;
  Tables tables{.batch = take_batch(lasting, problem, shape)};
  tables.dense_statistics = tables.batch.statistics;
  tables.shares = lasting.take<abi::ShardShare>(shape.ranks * tokens);
  if (problem.sums_grad_hidden) {
    tables.partial_grad_hidden = {
        .data = reinterpret_cast<char*>(workspace.take<float>(tokens * problem.hidden)),
        .position_stride = problem.hidden * size_of(DType::kFloat32)};
  }
  if (problem.saves_hidden_gradient)
    tables.saved_hidden_gradient = saved.take_matrix(tokens, problem.hidden, DType::kFloat32);
  if (problem.has_entries()) take_entries(workspace, problem, shape, tables);
  if (const auto own_bytes = problem.kind->own_bytes)
    tables.own = workspace.take<char>(own_bytes(problem, shape, schedule));
  if (problem.extras.any()) {
    tables.extras = workspace.take<abi::RowExtras>(tokens);
    tables.extra_shares = workspace.take<abi::RowExtras>(shape.ranks * tokens);
  }
  const Route route = dense_route(problem, target, schedule.route);
  if (route == Route::kDirect) return tables;
  if (uses_library(target, route)) {
    tables.product_scratch = workspace.take<char>(
        static_cast<int64_t>(jit::kProductScratchBytes + schedule.extra_scratch_bytes));
  }
  if (problem.bias)
    tables.bias = workspace.take<float>(abi::round_up(problem.vocab, abi::kScoreBlockColumns));
  if (problem.grad_bias) tables.bias_sums = workspace.take<float>(problem.vocab);
  if (!problem.has_gradient()) return tables;
  const int rows = is_lean(route) ? shape.tokens : schedule.chunk_rows;
  tables.selection = {.tokens = workspace.take<int>(rows),
                      .source_rows = workspace.take<int>(rows),
                      .movers = workspace.take<int>(rows),
                      .scales = workspace.take<float>(rows)};
  return tables;
}

ChunkLayout lay_out_chunk(const Problem& problem, const Target& target, const Shape& shape,
                          const Schedule& schedule, Arena& workspace, Arena& saved) {
  const Route route = dense_route(problem, target, schedule.route);
  const bool wgmma = uses_wgmma(route);
  const bool lean = is_lean(route);
  const DType score = wgmma ? DType::kBFloat16 : DType::kFloat32;
  const int64_t rows = schedule.chunk_rows;
  ChunkLayout chunk;
  if (cuts_between_sequences(problem, shape, schedule))
    chunk.chunk_starts = workspace.array<int>(sequence_slots(shape));
  // TMA is slow to fill the part of a box that lies outside its matrix.
  chunk.inputs = workspace.matrix(wgmma ? abi::round_up<int64_t>(rows, abi::kBoxSide) : rows,
                                  problem.hidden, operand_dtype(problem, target));
  if (problem.saves_scores() && !lean) {
    chunk.scores = saved.matrix(shape.tokens, problem.vocab, score);
  } else if (!wgmma || (problem.has_gradient() && !lean)) {
    chunk.scores = workspace.matrix(rows, problem.vocab, score);
  }
  if (wgmma) {
    if (!lean)
      chunk.best_others = (problem.saves_scores() ? saved : workspace).array<float>(shape.tokens);
    chunk.anchors = workspace.array<abi::RowAnchor>(rows);
    const int blocks = abi::ceil_div(problem.vocab, abi::kScoreBlockColumns);
    if (problem.extras.any()) chunk.block_extras = workspace.array<abi::BlockExtras>(rows, blocks);
    // The rows' sums are spent by the time that the hidden gradient's tiles are split.
    const int64_t before_sums = workspace.mark();
    chunk.block_sums = workspace.array<abi::BlockSums>(rows, blocks);
    workspace.rewind(before_sums);
    chunk.split_sums =
        workspace.array<float>(schedule.split_tiles, abi::kSplitTileRows * abi::kSplitTileColumns);
    chunk.split_arrivals = workspace.array<int>(schedule.split_tiles, abi::kSplitTileWarps);
    workspace.rewind(workspace.peak());
  }
  if (lean || !problem.has_gradient()) return chunk;
  if (uses_library(target, route))
    chunk.hidden_sums = take_hidden_sums(workspace, problem, schedule.chunk_rows);
  if (rows < shape.tokens) chunk.weight_sums = take_weight_sums(workspace, problem, problem.vocab);
  if (schedule.staircase) {
    const int64_t start = workspace.mark();
    take_staircase(workspace, problem, target, schedule);
    chunk.stairs = workspace.since(start);
  }
  return chunk;
}

Layout lay_out(const Problem& problem, const Target& target, const Shape& shape,
               const Schedule& schedule) {
  Arena workspace(op::kWorkspace);
  Arena saved(op::kSavedState);
  take_tables(problem, target, shape, schedule, workspace, saved);
  Layout layout{.tables = {workspace.since(0), saved.since(0)}};
  if (const Route route = dense_route(problem, target, schedule.route); route != Route::kDirect) {
    op::Region best_others;
    if (route == Route::kLean && (problem.saved || problem.has_gradient())) {
      // The scores come last in a saved state, so nothing else there moves with their size.
      Arena& arena = problem.saves_scores() ? saved : workspace;
      best_others = arena.array<float>(shape.tokens);
      layout.kept = arena.matrix(shape.tokens, schedule.kept_columns, DType::kBFloat16);
    }
    const int64_t before_chunk = workspace.mark();
    layout.chunk = lay_out_chunk(problem, target, shape, schedule, workspace, saved);
    if (is_lean(route)) layout.chunk.best_others = best_others;
    if (is_lean(route) && problem.has_gradient()) {
      workspace.rewind(before_chunk);
      layout.slab = lay_out_slab(problem, target, shape, schedule, workspace);
      layout.slab_room = workspace.since(before_chunk);
    }
  }
  layout.workspace_bytes = workspace.peak();
  layout.saved_bytes = saved.peak();
  return layout;
}

bool cuts_between_sequences(const Problem& problem, const Shape& shape, const Schedule& schedule) {
  return problem.objective.needs_sequence && problem.has_gradient() && !is_lean(schedule.route) &&
         schedule.route != Route::kSparse && schedule.chunk_rows < shape.tokens;
}

int chunk_count(const Problem& problem, const Shape& shape, const Schedule& schedule) {
  if (schedule.chunk_rows >= shape.tokens) return 1;
  if (!cuts_between_sequences(problem, shape, schedule))
    return abi::ceil_div(shape.tokens, schedule.chunk_rows);
  // A chunk ends only when the next sequence does not fit, which bounds both what it holds and
  // the room that it leaves.
  return std::min(abi::ceil_div(shape.sequences, schedule.chunk_rows / shape.longest),
                  abi::ceil_div(shape.tokens, schedule.chunk_rows - shape.longest + 1));
}

}  // namespace grpojit::head
