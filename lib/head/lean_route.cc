#include "lib/head/lean_route.h"

#include <algorithm>

#include "lib/head/entries.h"
#include "lib/head/lean_forward.h"
#include "lib/head/lean_memory.h"
#include "lib/head/linear_steps.h"

namespace grpojit::head {
namespace {

class LeanBackward {
 public:
  LeanBackward(Steps& steps, Products& products)
      : steps_(steps), products_(products), problem_(steps.problem), buffers_(steps.buffers) {}

  // `has_scores` says whether `buffers.scores` still holds what the forward kept.
  void run(bool has_scores) {
    differentiate_entries(steps_, steps_.live_rows());
    const abi::RowList active = select_rows();
    LeanMemory memory(steps_, active.limit);
    if (!memory.sweep()) {
      if (problem_.grad_input) hidden_gradient_by_rows(active);
      return parameter_gradients_by_rows(active, 0);
    }
    const Buffers planned = buffers_;
    sweep_all_rows(active, memory, has_scores);
    buffers_ = planned;
    parameter_gradients_by_rows(active, memory.lent_from());
  }

  // After a forward that has computed the hidden gradient.
  void run_for_parameters() { parameter_gradients_by_rows(select_rows(), 0); }

 private:
  abi::RowList select_rows() { return products_.narrow(steps_.select_active(steps_.live_rows())); }

  void load_rows(const abi::RowList& rows) {
    steps_.gather(rows, buffers_.backward_inputs, /*scaled=*/false);
    if (buffers_.scaled_inputs.data != buffers_.backward_inputs.data)
      steps_.gather(rows, buffers_.scaled_inputs, /*scaled=*/true);
    products_.begin_slabs(rows);
  }

  void recompute_gradient(const abi::RowList& rows, Slab slab) {
    products_.recompute_gradient(rows, slab);
    patch_entries(steps_, rows, logit_gradient(buffers_), slab);
  }

  // Each slab's logit gradient serves both GEMMs. The exception is the columns whose weight
  // gradient is lent out, which get only the hidden gradient's here.
  void sweep_all_rows(const abi::RowList& rows, LeanMemory& memory, bool has_scores) {
    const SweepBuffers& sweep = *memory.sweep();
    buffers_.backward_inputs = sweep.inputs;
    buffers_.scaled_inputs = sweep.scaled_inputs;
    buffers_.hidden_sums = sweep.hidden_sums;
    buffers_.row_gradients = sweep.row_gradients;

    const int lent_from = memory.lent_from();
    int done = 0;  // Columns, for the hidden gradient.
    const auto multiply = [&](Slab slab) {
      const Turn turn{.first = done == 0, .last = done + slab.columns == problem_.vocab};
      done += slab.columns;
      if (problem_.grad_input) products_.hidden_product(rows, slab, turn);
      if (slab.first < lent_from) parameter_gradients(steps_, products_, rows, rows, slab, {});
    };
    // A forward cannot know what its backward will lend, and may have kept scores beyond that.
    const Slab kept{.columns = has_scores ? std::min(buffers_.kept_columns, lent_from) : 0};
    if (kept.columns > 0) {
      buffers_.backward_scores = buffers_.scores;
      products_.pack_gradient(rows, steps_.live_rows(), {});
      patch_entries(steps_, rows, buffers_.scores, kept);
      multiply(kept);
    }
    memory.offer(buffers_.kept_room, rows.limit);
    // Only now, since kept scores have their own row scales, and hidden states scaled by those.
    load_rows(rows);

    const auto sweep_columns = [&](int first, int end, bool writes) {
      while (first < end) {
        const auto [slab, scores] = memory.place(first, end, writes ? first : kept.columns, writes);
        buffers_.backward_scores = scores;
        recompute_gradient(rows, slab);
        multiply(slab);
        first += slab.columns;
      }
    };
    // These go first, while most of the weight gradient is still free for their slabs.
    if (problem_.grad_input) sweep_columns(lent_from, problem_.vocab, /*writes=*/false);
    sweep_columns(kept.columns, lent_from, /*writes=*/true);
  }

  // Where the rows do not fit at once, each gradient has a sweep of its own, so that only one part
  // of one gradient is ever held in fp32.
  void hidden_gradient_by_rows(const abi::RowList& active) {
    const Schedule& schedule = steps_.schedule;
    for_each_part(active, schedule.slab_rows, [&](const abi::RowList& rows, Turn /*turn*/) {
      load_rows(rows);
      for_each_part(problem_.vocab, schedule.slab_columns, [&](int first, int count, Turn turn) {
        recompute_gradient(rows, {.first = first, .columns = count});
        products_.hidden_product(rows, {.first = first, .columns = count}, turn);
      });
    });
  }

  void parameter_gradients_by_rows(const abi::RowList& active, int from) {
    if (from == problem_.vocab || !(problem_.grad_weight || problem_.grad_bias)) return;
    const Schedule& schedule = steps_.schedule;
    for_each_part(
        problem_.vocab - from, schedule.slab_columns, [&](int first, int count, Turn /*turn*/) {
          const Slab slab{.first = from + first, .columns = count};
          for_each_part(active, schedule.slab_rows, [&](const abi::RowList& rows, Turn turn) {
            load_rows(rows);
            recompute_gradient(rows, slab);
            parameter_gradients(steps_, products_, rows, rows, slab, turn);
          });
        });
  }

  Steps& steps_;
  Products& products_;
  const Problem& problem_;
  Buffers& buffers_;
};

// A forward and a backward in one call can keep scores in the weight gradient.
void borrow_room_for_scores(const LeanMemory& memory, Buffers& buffers) {
  if (!memory.sweep()) return;
  const std::optional<LeanMemory::Placed> room =
      memory.borrow(0, memory.lent_from(), 0, /*writes=*/true);
  if (!room || room->slab.columns <= buffers.kept_columns) return;
  buffers.scores = room->scores;
  buffers.kept_columns = room->slab.columns;
}

}  // namespace

void run_lean_route(Steps& steps, Products& products, Saved saved) {
  const bool forwards = saved == Saved::kNothing;
  const bool differentiates = steps.problem.has_gradient();
  // Where most rows are sparse, scores are not worth keeping.
  if (forwards && differentiates && steps.schedule.sparse_entries == 0) {
    const LeanMemory memory(steps, steps.call.shape.tokens);
    if (const std::optional<Schedule> chunks = plan_hidden_gradient_chunks(steps, memory)) {
      forward_with_hidden_gradient(steps, products, *chunks, memory.whole_weight_gradient());
      return LeanBackward(steps, products).run_for_parameters();
    }
    if (kernels::uses_wgmma(steps.dense_route)) borrow_room_for_scores(memory, steps.buffers);
  }
  if (forwards) forward_all_rows(steps, products);
  if (differentiates) LeanBackward(steps, products).run(forwards || saved == Saved::kScores);
}

}  // namespace grpojit::head
