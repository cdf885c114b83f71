#include "lib/head/buffers.h"

#include <algorithm>

#include "lib/head/arena.h"
#include "lib/head/staircase_room.h"
#include "lib/jit/device.h"
#include "lib/kernels/family.h"

namespace grpojit::head {
namespace {

using kernels::is_lean;
using kernels::uses_wgmma;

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

void take_entries(Arena& arena, const Problem& problem, const Shape& shape, Buffers& buffers) {
  const int64_t most = int64_t{shape.tokens} + shape.support_ids + shape.score_ids;
  buffers.entries = {
      .offsets_ok = arena.take<int>(1),
      .ranges = arena.take<abi::EntryRange>(shape.tokens),
      .is_whole = arena.take<bool>(shape.tokens),
      .keys = arena.take<abi::u32>(most),
      .logits = arena.take<float>(most),
      .gradients = arena.take<float>(problem.has_gradient() ? most : 0),
      .score_order = arena.take<abi::u64>(problem.has_gradient() ? shape.score_ids : 0)};
  if (problem.support) buffers.dense_statistics = arena.take<abi::RowStatistics>(shape.tokens);
  if (problem.scored && problem.sharded) buffers.score_sums = arena.take<float>(shape.score_ids);
  if (!problem.may_have_sparse_rows()) return;
  buffers.dense_rows = arena.take<int>(shape.tokens);
  if (!problem.grad_weight && !problem.grad_bias) return;
  buffers.entries_by_column = {.counts = arena.take<int>(problem.vocab + 1),
                               .starts = arena.take<int>(problem.vocab),
                               .items = arena.take<abi::u64>(most)};
}

abi::SampleRoom take_sampler(Arena& arena, const Problem& problem, const Shape& shape,
                             const Schedule& schedule) {
  const int64_t rows = schedule.chunk_rows;
  const int64_t blocks = abi::ceil_div(problem.vocab, abi::kScoreBlockColumns);
  const int64_t row_bytes =
      int64_t{problem.vocab} * (problem.is_linear() ? 4 : size_of(problem.dtype));
  const int64_t swept = abi::is_worth_sweeping(problem.vocab) ? rows : 0;
  return {.logits = uses_wgmma(schedule.route)
                        ? arena.matrix(rows, blocks * abi::kScoreBlockColumns, DType::kFloat32)
                        : abi::Field{},
          .masses = arena.take<abi::BlockMass>(rows * blocks),
          .spans = arena.take<char>(rows * abi::span_count(row_bytes) * abi::kSpanSumsBytes),
          .swept = arena.take<abi::SweptRow>(swept),
          .swept_lists = arena.take<abi::SweptLists>(swept),
          .swept_sums = arena.take<abi::SweptSums>(swept * abi::slice_count(problem.vocab) *
                                                   abi::kSamplerWarps),
          .draws = arena.take<abi::DrawnRow>(rows),
          .ranks = arena.take<abi::Rank>(rows * shape.listed_ids),
          .dots = arena.take<float>(problem.is_linear() ? rows * shape.listed_ids : 0)};
}

class HeadLayout {
 public:
  HeadLayout(const Problem& problem, const Target& target, const Shape& shape,
             const Schedule& schedule, Arena& workspace, Buffers& buffers)
      : problem_(problem),
        target_(target),
        shape_(shape),
        schedule_(schedule),
        workspace_(workspace),
        buffers_(buffers),
        wgmma_(uses_wgmma(schedule.route)),
        library_(kernels::uses_library(target, schedule.route)),
        lean_(is_lean(schedule.route)),
        operand_(kernels::operand_dtype(problem, target)),
        score_(wgmma_ ? DType::kBFloat16 : DType::kFloat32) {}

  void take_all(Arena& saved) {
    take_shared();
    if (lean_ && wgmma_ && (problem_.saved || problem_.has_gradient()))
      take_kept(problem_.saves_scores() ? saved : workspace_);
    const size_t shared_end = workspace_.mark();
    take_chunk(saved);
    if (!problem_.has_gradient()) return;
    if (lean_) {
      workspace_.rewind(shared_end);
      take_slab();
      buffers_.lean_backward = {.data = buffers_.backward_inputs.data,
                                .bytes = workspace_.peak() - shared_end};
    } else {
      take_chunk_backward();
    }
  }

  void take_chunk_alone() {
    take_chunk_starts();
    take_chunk(workspace_);
    take_chunk_backward();
  }

 private:
  void take_chunk_starts() {
    if (cuts_between_sequences(problem_, shape_, schedule_))
      buffers_.chunk_starts = workspace_.take<int>(sequence_slots(shape_));
  }

  void take_shared() {
    if (library_)
      buffers_.product_scratch = workspace_.take<char>(
          static_cast<int64_t>(jit::kProductScratchBytes + schedule_.extra_scratch_bytes));
    if (problem_.bias)
      buffers_.bias =
          workspace_.take<float>(abi::round_up(problem_.vocab, abi::kScoreBlockColumns));
    if (problem_.grad_bias) buffers_.bias_sums = workspace_.take<float>(problem_.vocab);
    take_chunk_starts();
    if (!problem_.has_gradient()) return;
    const int rows = lean_ ? shape_.tokens : schedule_.chunk_rows;
    buffers_.selection = {.tokens = workspace_.take<int>(rows),
                          .source_rows = workspace_.take<int>(rows),
                          .movers = workspace_.take<int>(rows),
                          .scales = workspace_.take<float>(rows)};
  }

  // The scores come last in a saved state, so nothing else there moves with their size.
  void take_kept(Arena& arena) {
    buffers_.best_others = arena.take<float>(shape_.tokens);
    buffers_.kept_columns = schedule_.kept_columns;
    buffers_.kept_room = arena.matrix(shape_.tokens, schedule_.kept_columns, score_);
    if (schedule_.kept_columns > 0) buffers_.scores = buffers_.kept_room;
  }

  void take_chunk(Arena& saved) {
    const int64_t rows = schedule_.chunk_rows;
    // TMA is slow to fill the part of a box that lies outside its matrix.
    buffers_.inputs = workspace_.matrix(wgmma_ ? abi::round_up<int64_t>(rows, abi::kBoxSide) : rows,
                                        problem_.hidden, operand_);
    if (!lean_) buffers_.kept_columns = problem_.vocab;
    if (problem_.saves_scores() && !lean_) {
      buffers_.scores = saved.matrix(shape_.tokens, problem_.vocab, score_);
    } else if (!wgmma_ || (problem_.has_gradient() && !lean_)) {
      buffers_.scores = workspace_.matrix(rows, problem_.vocab, score_);
    }
    if (!wgmma_) return;
    if (!lean_)
      buffers_.best_others =
          (problem_.saves_scores() ? saved : workspace_).take<float>(shape_.tokens);
    buffers_.anchors = workspace_.take<abi::RowAnchor>(rows);
    const int64_t blocks = rows * abi::ceil_div(problem_.vocab, abi::kScoreBlockColumns);
    if (problem_.extras.any()) buffers_.block_extras = workspace_.take<abi::BlockExtras>(blocks);
    // The rows' sums are spent by the time that the hidden gradient's tiles are split.
    const size_t before_sums = workspace_.mark();
    buffers_.sums = workspace_.take<abi::BlockSums>(blocks);
    workspace_.rewind(before_sums);
    const int64_t tiles = schedule_.split_tiles;
    buffers_.split = {
        .sums = workspace_.take<float>(tiles * abi::kSplitTileRows * abi::kSplitTileColumns),
        .arrivals = workspace_.take<int>(tiles * abi::kSplitTileWarps),
        .tiles = schedule_.split_tiles};
    workspace_.rewind(workspace_.peak());
  }

  void take_chunk_backward() {
    buffers_.backward_inputs = buffers_.scaled_inputs = buffers_.inputs;
    buffers_.backward_scores = buffers_.scores;
    if (library_) take_hidden_sums(schedule_.chunk_rows);
    if (schedule_.chunk_rows < shape_.tokens) take_weight_sums(problem_.vocab);
    if (schedule_.staircase)
      buffers_.stairs = take_staircase(workspace_, problem_, target_, schedule_);
  }

  void take_slab() {
    const int rows = schedule_.slab_rows;
    buffers_.backward_inputs = buffers_.scaled_inputs =
        workspace_.matrix(rows, problem_.hidden, operand_);
    if (problem_.grad_weight && normalises_rows(problem_, target_)) {
      buffers_.scaled_inputs = workspace_.matrix(rows, problem_.hidden, operand_);
    }
    buffers_.backward_scores = workspace_.matrix(rows, schedule_.slab_columns, score_);
    if (wgmma_) buffers_.row_gradients = workspace_.take<abi::RowGradient>(rows);
    // Where there are weight sums, the two gradients have a sweep each.
    const size_t before_sums = workspace_.mark();
    take_hidden_sums(rows);
    workspace_.rewind(before_sums);
    if (rows < shape_.tokens) take_weight_sums(schedule_.slab_columns);
  }

  void take_hidden_sums(int rows) {
    if (problem_.grad_input)
      buffers_.hidden_sums = workspace_.matrix(rows, problem_.hidden, DType::kFloat32);
  }

  void take_weight_sums(int rows) {
    if (!problem_.grad_weight || problem_.grad_weight_fp32) return;
    buffers_.weight_sums = workspace_.matrix(rows, problem_.hidden, DType::kFloat32);
  }

  const Problem& problem_;
  const Target& target_;
  const Shape& shape_;
  const Schedule& schedule_;
  Arena& workspace_;
  Buffers& buffers_;
  bool wgmma_;
  bool library_;
  bool lean_;
  DType operand_;
  DType score_;
};

}  // namespace

Buffers lay_out(const Problem& problem, const Target& target, const Shape& shape,
                const Schedule& schedule, void* workspace, void* saved) {
  Buffers buffers;
  if (!problem.has_tokens()) return buffers;
  Arena workspace_arena(workspace);
  Arena saved_arena(saved);
  Arena& lasting = problem.saved ? saved_arena : workspace_arena;
  buffers.batch = take_batch(lasting, problem, shape);
  buffers.dense_statistics = buffers.batch.statistics;
  buffers.shares = lasting.take<abi::ShardShare>(int64_t{shape.ranks} * shape.tokens);
  if (problem.sums_grad_hidden) {
    buffers.hidden_term = {.data = reinterpret_cast<char*>(
                               workspace_arena.take<float>(int64_t{shape.tokens} * problem.hidden)),
                           .position_stride = problem.hidden * size_of(DType::kFloat32)};
  }
  if (problem.saves_hidden_gradient)
    buffers.saved_hidden_gradient =
        saved_arena.matrix(shape.tokens, problem.hidden, DType::kFloat32);
  if (problem.has_entries()) take_entries(workspace_arena, problem, shape, buffers);
  if (problem.is_sampler())
    buffers.sampler = take_sampler(workspace_arena, problem, shape, schedule);
  if (problem.extras.any()) {
    buffers.extras = workspace_arena.take<abi::RowExtras>(shape.tokens);
    buffers.extra_shares =
        workspace_arena.take<abi::RowExtras>(int64_t{shape.ranks} * shape.tokens);
  }
  Schedule dense = schedule;
  dense.route = kernels::dense_route(problem, target, schedule.route);
  if (dense.route != Route::kDirect)
    HeadLayout(problem, target, shape, dense, workspace_arena, buffers).take_all(saved_arena);
  buffers.workspace_bytes = workspace_arena.peak();
  buffers.saved_bytes = saved_arena.peak();
  return buffers;
}

void move_chunk_buffers(const Problem& problem, const Target& target, const Shape& shape,
                        const Schedule& schedule, void* memory, Buffers& buffers) {
  Arena arena(memory);
  HeadLayout(problem, target, shape, schedule, arena, buffers).take_chunk_alone();
}

abi::Field kept_scores(char* data, int columns) {
  return {.data = data,
          .position_stride = columns * size_of(DType::kBFloat16),
          .element = abi::Element::kBF16};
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

bool normalises_rows(const Problem& problem, const Target& target) {
  return problem.is_linear() && kernels::operand_dtype(problem, target) == DType::kFloat16;
}

}  // namespace grpojit::head
