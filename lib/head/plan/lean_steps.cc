#include "lib/head/plan/lean_steps.h"

#include "lib/head/plan/lean_memory.h"
#include "lib/head/plan/schedule_search.h"
#include "lib/head/plan/token_steps.h"
#include "lib/head/run/batch_steps.h"
#include "lib/head/run/library_products.h"
#include "lib/head/run/wgmma_products.h"
#include "lib/head/sparse/entries.h"

namespace grpojit::head {
namespace {

using enum op::Access;

// The current rows, as the slabs' GEMMs read them.
struct LoadedRows {
  int inputs;
  int scaled_inputs;
  int row_gradients;
};

LoadedRows list_load(StepList& list, const SlabLayout& layout) {
  const int inputs = list.define("the slabs' hidden states", layout.inputs);
  const int scaled = list.define("the slabs' scaled hidden states", layout.scaled_inputs);
  const int gradients = list.define("the rows' coefficients", layout.row_gradients);
  list.add(GRPOJIT_ACTION(gather_hidden_states),
           {{kInputs, kWrite, inputs}, {kScaledInputs, kWrite, scaled}});
  if (uses_wgmma(list.route))
    list.add(GRPOJIT_ACTION(wgmma::describe_rows), {{kRowGradients, kWrite, gradients}});
  return {inputs, scaled != op::kNoValue ? scaled : inputs, gradients};
}

// Computes the current slab's logits again, straight into their gradient.
int list_recompute(StepList& list, const LoadedRows& rows, const op::Region& region) {
  const int scores = list.define(kSlabValue, region);
  list.add(uses_wgmma(list.route) ? GRPOJIT_ACTION(wgmma::recompute_gradient)
                                  : GRPOJIT_ACTION(library::recompute_gradient),
           {{kInputs, kRead, rows.inputs},
            {kRowGradients, kRead, rows.row_gradients},
            {kScores, kWrite, scores}});
  if (list.problem.has_entries())
    list.add(GRPOJIT_ACTION(patch_entries), {{kScores, kUpdate, scores}});
  return scores;
}

void list_parameter_products(StepList& list, int scores, int scaled_inputs, int sums,
                             int gradient) {
  if (list.problem.grad_weight) list_weight_product(list, scores, scaled_inputs, sums, gradient);
  if (list.problem.grad_bias)
    list.add(GRPOJIT_ACTION(sum_bias_gradient), {{kScores, kRead, scores}});
}

// Where the rows do not fit at once, each gradient has a sweep of its own, so that only one part
// of one gradient is ever held in fp32.
void list_hidden_gradient_by_rows(StepList& list) {
  const SlabLayout& layout = list.layout.slab;
  list.repeat_over_rows(GRPOJIT_ACTION(for_each_part), list.schedule.slab_rows, [&] {
    const LoadedRows rows = list_load(list, layout);
    const op::Use sums{kHiddenSums, kBuild,
                       list.define("the hidden gradient's sums", layout.hidden_sums)};
    list.repeat_over_slabs(list.slab, list.schedule.slab_columns, [&] {
      list_hidden_product(list, list_recompute(list, rows, layout.scores), sums);
    });
  });
}

void list_parameter_gradients_by_rows(StepList& list, int first_column) {
  const Problem& problem = list.problem;
  const SlabLayout& layout = list.layout.slab;
  const Slab columns{first_column, problem.vocab - first_column};
  if (columns.columns == 0 || !(problem.grad_weight || problem.grad_bias)) return;
  const int gradient = list.define_weight_gradient(columns);
  const int sums = list.define("the weight gradient's sums", layout.weight_sums);
  list.repeat_over_slabs(columns, list.schedule.slab_columns, [&] {
    list.repeat_over_rows(GRPOJIT_ACTION(for_each_part), list.schedule.slab_rows, [&] {
      const LoadedRows rows = list_load(list, layout);
      list_parameter_products(list, list_recompute(list, rows, layout.scores), rows.scaled_inputs,
                              sums, gradient);
    });
  });
}

// One pass over the columns with all rows at once, in which each slab's logit gradient serves both
// GEMMs. The exception is the columns whose rows of the weight gradient are lent out: they add only
// to the hidden gradient here, and the caller comes back for them.
void list_sweep(StepList& list, LeanMemory& memory, Scores kept, int kept_columns) {
  const Problem& problem = list.problem;
  const SlabLayout& layout = *memory.sweep();
  const int lent_from = memory.lent_from();
  const op::Use sums{kHiddenSums, kBuild,
                     list.define("the hidden gradient's sums", layout.hidden_sums)};
  const auto multiply = [&](int scores, int scaled_inputs) {
    if (problem.grad_input) list_hidden_product(list, scores, sums);
    if (list.slab.first < lent_from)
      list_parameter_products(list, scores, scaled_inputs, op::kNoValue,
                              list.define_weight_gradient(list.slab));
  };
  // A forward cannot know what its backward will lend, and may have kept scores beyond that.
  const int done = std::min(kept_columns, lent_from);
  if (done > 0) {
    list.repeat_over_slabs({0, done}, done, [&] {
      // A row of kept scores is only a multiple of its gradient. The weight's GEMM gets that factor
      // through a scaled copy of the hidden states, which the later slabs then overwrite.
      const int scaled = problem.grad_weight
                             ? list.define("the scaled hidden states", layout.inputs)
                             : op::kNoValue;
      const op::Use scores{kScores, kUpdate, kept.scores};
      list.add(GRPOJIT_ACTION(wgmma::pack_gradient),
               {scores, {kBestOthers, kRead, kept.best_others}, {kScaledInputs, kWrite, scaled}});
      if (problem.has_entries()) list.add(GRPOJIT_ACTION(patch_entries), {scores});
      multiply(kept.scores, scaled);
    });
    list.clears_inactive_rows = true;
  }
  memory.offer(list.layout.kept);
  const LoadedRows rows = list_load(list, layout);
  const auto sweep_columns = [&](int first, int end, bool writes) {
    while (first < end) {
      const op::Region region = memory.place(end - first, writes ? first : done, writes);
      const auto columns = static_cast<int>(region.columns);
      list.repeat_over_slabs({first, columns}, columns, [&] {
        multiply(list_recompute(list, rows, region), rows.scaled_inputs);
      });
      first += columns;
    }
  };
  // These go first, while most of the weight gradient is still free for their slabs.
  if (problem.grad_input) sweep_columns(lent_from, problem.vocab, /*writes=*/false);
  sweep_columns(done, lent_from, /*writes=*/true);
}

// In GEMMs of the whole batch, less the forward's one.
double backward_cost(const StepList& list, const Problem& problem, const Schedule& schedule) {
  return ScheduleSearch(problem, list.device, list.shape, {}).cost(schedule) - 1;
}

// Of a backward that is all slabs. The scores that a sweep may keep are not counted as a saving,
// since its last slabs get so narrow that they lose about as much.
double slabs_cost(const StepList& list, const LeanMemory& memory) {
  Schedule slabs = list.schedule;
  if (!memory.sweep()) return backward_cost(list, list.problem, slabs);
  const int vocab = list.problem.vocab;
  slabs.slab_rows = list.shape.tokens;
  slabs.slab_columns = static_cast<int>(memory.place(vocab, 0, /*writes=*/true).columns);
  return backward_cost(list, list.problem, slabs) + 1.0 * (vocab - memory.lent_from()) / vocab;
}

// A long batch has no room for the fp32 sums of its hidden gradient. So the forward computes that
// gradient too, a chunk of rows at a time, with the scores in the memory of the weight gradient.
// Only the weight gradient's logits are computed again, and any length takes four GEMMs. It returns
// false if the chunks do not fit, or if slabs would be faster.
bool list_hidden_gradient_in_forward(StepList& list, const LeanMemory& memory) {
  const op::Region room = memory.whole_weight_gradient();
  if (!list.problem.grad_input || list.schedule.slab_rows >= list.shape.tokens || room.bytes() == 0)
    return false;
  Problem hidden = list.problem;
  hidden.grad_weight = hidden.grad_bias = false;
  Problem parameters = list.problem;
  parameters.grad_input = false;
  const Target& target = list.device.target;
  // The search counts the matrix library's scratch, which stays in the workspace.
  const Budget budget{.limit = room.bytes() +
                               (uses_library(target, list.route) ? jit::kProductScratchBytes : 0)};
  const ScheduleSearch search(hidden, list.device, list.shape, budget);
  std::optional<Schedule> chunks =
      search.chunked(uses_wgmma(list.route) ? Route::kFused : Route::kPortable);
  if (!chunks ||
      backward_cost(list, hidden, *chunks) + backward_cost(list, parameters, list.schedule) >=
          slabs_cost(list, memory))
    return false;
  search.add_split_room(*chunks);
  op::Arena arena(room);
  list_chunks(list, hidden, *chunks,
              lay_out_chunk(hidden, target, list.shape, *chunks, arena, arena));
  return true;
}

}  // namespace

void list_lean_steps(StepList& list) {
  const bool forwards = list.held == Saved::kNothing;
  LeanMemory memory(list);
  op::Region kept = forwards || list.held == Saved::kScores ? list.layout.kept : op::Region{};
  // Where most rows are sparse, scores are not worth keeping.
  if (forwards && list.schedule.sparse_entries == 0) {
    if (list_hidden_gradient_in_forward(list, memory)) {
      list.add(GRPOJIT_ACTION(select_rows));
      return list_parameter_gradients_by_rows(list, 0);
    }
    // A forward and a backward in one call can keep scores in the weight gradient.
    if (uses_wgmma(list.route) && memory.sweep()) {
      const op::Region borrowed = memory.borrow(memory.lent_from(), 0, /*writes=*/true);
      if (borrowed.columns > kept.columns) kept = borrowed;
    }
  }
  Scores scores;
  if (kept.columns > 0) {
    scores = {list.define_saved(kKeptValue, kept, !forwards),
              list.define_saved("the best other scores", list.layout.chunk.best_others, !forwards)};
  }
  if (forwards) list_forward(list, scores);
  if (list.problem.has_entries()) list.add(GRPOJIT_ACTION(differentiate_entries));
  list.add(GRPOJIT_ACTION(select_rows));
  if (memory.sweep()) {
    list_sweep(list, memory, scores, static_cast<int>(kept.columns));
  } else if (list.problem.grad_input) {
    list_hidden_gradient_by_rows(list);
  }
  list_parameter_gradients_by_rows(list, memory.sweep() ? memory.lent_from() : 0);
}

}  // namespace grpojit::head
