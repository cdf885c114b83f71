#include "lib/head/lean_forward.h"

#include "lib/head/entries.h"
#include "lib/head/linear_steps.h"
#include "lib/head/schedule_search.h"

namespace grpojit::head {
namespace {

Problem hidden_gradient_alone(Problem problem) {
  problem.grad_weight = problem.grad_bias = false;
  return problem;
}

// These costs count GEMMs of the whole batch, and leave out the forward's.
double backward_cost(const Steps& steps, const Problem& problem, const Schedule& schedule) {
  return ScheduleSearch(problem, steps.device.info(), steps.call.shape, {}).cost(schedule) - 1;
}

// A sweep also keeps some scores, but that saves only what its narrow last slabs lose.
double slabs_cost(const Steps& steps, const LeanMemory& memory) {
  Schedule slabs = steps.schedule;
  if (!memory.sweep()) return backward_cost(steps, steps.problem, slabs);
  const int vocab = steps.problem.vocab;
  slabs.slab_rows = steps.call.shape.tokens;
  slabs.slab_columns = memory.place(0, vocab, 0, /*writes=*/true).slab.columns;
  return backward_cost(steps, steps.problem, slabs) + 1.0 * (vocab - memory.lent_from()) / vocab;
}

void run_hidden_chunk(Steps& steps, Products& products, const abi::RowList& chunk, Turn turn) {
  products.forward(chunk);
  steps.apply_objective(chunk);
  differentiate_entries(steps, chunk);
  products.differentiate_in_place(chunk);
  const abi::RowList active = products.narrow(steps.select_active(chunk));
  products.pack_gradient(active, chunk, turn);
  const Slab all{.columns = steps.problem.vocab};
  patch_entries(steps, active, logit_gradient(steps.buffers), all);
  products.hidden_product(active, all, {});
}

}  // namespace

std::optional<Schedule> plan_hidden_gradient_chunks(const Steps& steps, const LeanMemory& memory) {
  if (!steps.problem.grad_input || steps.schedule.slab_rows >= steps.call.shape.tokens)
    return std::nullopt;
  const Problem hidden = hidden_gradient_alone(steps.problem);
  const size_t room = memory.whole_weight_gradient().bytes;
  if (room == 0) return std::nullopt;
  // The search counts the matrix library's scratch, which stays in the workspace.
  const Budget budget{
      .limit = room + (steps.buffers.product_scratch != nullptr ? jit::kProductScratchBytes : 0)};
  const ScheduleSearch search(hidden, steps.device.info(), steps.call.shape, budget);
  std::optional<Schedule> chunks =
      search.chunked(kernels::uses_wgmma(steps.dense_route) ? Route::kFused : Route::kPortable);
  if (!chunks) return std::nullopt;
  Problem parameters = steps.problem;
  parameters.grad_input = false;
  const double cost =
      backward_cost(steps, hidden, *chunks) + backward_cost(steps, parameters, steps.schedule);
  if (cost >= slabs_cost(steps, memory)) return std::nullopt;
  search.add_split_room(*chunks);
  return chunks;
}

void forward_with_hidden_gradient(Steps& steps, Products& products, const Schedule& chunks,
                                  Buffer room) {
  const Problem hidden = hidden_gradient_alone(steps.problem);
  const Shape& shape = steps.call.shape;
  const Buffers planned = steps.buffers;
  move_chunk_buffers(hidden, steps.device.info().target, shape, chunks, room.data, steps.buffers);
  steps.cut_chunks(chunks);
  for_each_chunk(steps, products, chunks, [&](const abi::RowList& chunk, Turn turn) {
    run_hidden_chunk(steps, products, chunk, turn);
  });
  steps.buffers = planned;
}

}  // namespace grpojit::head
