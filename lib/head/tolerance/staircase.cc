#include "lib/head/tolerance/staircase.h"

#include "lib/head/tolerance/staircase_room.h"

namespace grpojit::head {
namespace {

using abi::ceil_div;

// Adam scales each id's gradient by that id's own size, so a small error in norm is not enough. No
// id may lose more of its own gradient than this many tolerances.
constexpr float kOwnShareTolerances = 25;
// A gradient below this many tolerances of the average id's counts as that large. With the whole
// gradient clipped to a norm of 1, Adam's epsilon damps such ids.
constexpr float kOwnFloorTolerances = 0.1F;

abi::StairArgs stair_args(const Steps& steps) {
  const abi::RowList& active = steps.rows;
  const op::Region room = steps.region(kStairs);
  op::Arena arena(room, steps.memory[room.space]);
  const Call& call = steps.call;
  const Problem& problem = steps.problem;
  const Tables& tables = steps.tables;
  const StairBands bands =
      stair_bands(problem, steps.device.info().target, steps.schedule.route, active.limit);
  // Ranks add up the hidden gradient, and chunks the weight gradient, and so their errors too.
  const auto share_of = [&](int parts) {
    return call.gradient_tolerance / static_cast<float>(std::max(parts, 1));
  };
  const float weight_tolerance = share_of(chunk_count(problem, call.shape, steps.schedule));
  return {.batch = tables.dense_batch(),
          .rows = active,
          .room = take_staircase(arena, problem, steps.device.info().target, steps.schedule),
          .gradient = steps.logit_gradient(),
          .row_scales = tables.selection.scales,
          .scaled_inputs = steps.field(kScaledInputs),
          .weight = call[tensor::kWeight],
          .grad_hidden = problem.grad_input ? steps.grad_input : abi::Field{},
          .vocab = problem.vocab,
          .whole_vocab = call.shard.whole_vocab,
          .hidden = problem.hidden,
          .slope = call.transform.slope,
          .hidden_tolerance = share_of(call.shape.ranks),
          .weight_tolerance = weight_tolerance,
          .tolerance = call.gradient_tolerance,
          .own_share = kOwnShareTolerances * call.gradient_tolerance,
          .own_floor = kOwnFloorTolerances * weight_tolerance,
          // The backward will scale each row by a gradient that is not known yet.
          .bounds_each_row = problem.saves_hidden_gradient,
          .sharded = problem.sharded,
          .starts_tally = !steps.has_work_tally,
          .band_rows = bands.rows,
          .band_groups = bands.groups};
}

void order_rows(Steps& steps, const abi::StairArgs& args) {
  steps.launch(kernels::kMeasureRows, ceil_div(args.rows.limit, abi::kMeasuredRowsPerBlock), args);
  steps.launch(kernels::kOrderRows, ceil_div(args.rows.limit, abi::kRankedPerBlock) + 1, args);
}

void order_columns(Steps& steps, const abi::StairArgs& args) {
  steps.launch(kernels::kWeighColumns, int64_t{args.segments()} * args.slices(), args);
  steps.launch_threads(kernels::kKeyColumns, args.columns(), args);
  steps.launch(kernels::kSortSegments, args.segments(), args);
  steps.launch(kernels::kOrderGroups, ceil_div(args.groups(), abi::kRankedPerBlock), args);
}

void sort_operands(Steps& steps, const abi::StairArgs& args, const abi::RowList& sorted) {
  if (steps.problem.grad_input) {
    steps.launch(kernels::kAverageWeight, ceil_div(args.hidden, abi::kGroupColumns), args);
    steps.launch(kernels::kSortWeight,
                 ceil_div(abi::kMassColumns + args.columns(), abi::kMeasuredRowsPerBlock), args);
  }
  steps.launch(kernels::kSortGradient,
               int64_t{args.segments()} * ceil_div(sorted.limit, abi::kSortedRowsPerBlock), args);
  if (steps.problem.grad_weight) steps.gather(sorted, args.scaled_inputs, args.room.scales);
}

void cut_hidden_gradient(Steps& steps, const StairProducts& products, const abi::StairArgs& args,
                         const abi::RowList& sorted) {
  const int row_blocks = ceil_div(sorted.limit, abi::kStairThreads);
  steps.launch(kernels::kSumLevels, int64_t{row_blocks} * abi::kCutLevels, args);
  steps.launch(kernels::kCutProbe, row_blocks, args);
  products.hidden(steps, args, sorted);
  steps.launch(kernels::kMeasureHiddenProbe, ceil_div(sorted.limit, abi::kMeasuredRowsPerBlock),
               args);
  steps.launch(kernels::kCutHidden, ceil_div(sorted.limit, args.band_rows), args);
  products.hidden(steps, args, sorted);
}

void cut_weight_gradient(Steps& steps, const StairProducts& products, const abi::StairArgs& args,
                         const abi::RowList& sorted) {
  products.weight_probe(steps, args, sorted);
  steps.launch(kernels::kMeasureWeightProbe,
               ceil_div(args.probe_columns(), abi::kMeasuredRowsPerBlock), args);
  const int groups = abi::round_up(args.groups(), args.band_groups);
  steps.launch(kernels::kCutWeight, ceil_div(groups, abi::kMeasuredRowsPerBlock), args);
  products.weight(steps, args, sorted);
}

}  // namespace

void multiply_staircase(Steps& steps) {
  steps.staircase_is_done = false;
  // The matrix library needs the cuts on the host, and a capture cannot wait for them.
  if (steps.call.gradient_tolerance == 0 || steps.rows.limit == 0 ||
      (steps.uses_library && steps.device.is_capturing(steps.stream)))
    return;
  const StairProducts& products = steps.uses_library ? kLibraryStairs : kWgmmaStairs;
  const abi::StairArgs args = stair_args(steps);
  order_rows(steps, args);
  const int* bounds = args.room.state->bounds;
  const abi::RowList sorted = steps.narrow({.tokens = args.room.tokens,
                                            .bounds = bounds,
                                            .total = bounds + 1,
                                            .limit = steps.rows.limit});
  if (sorted.limit > 0) {
    order_columns(steps, args);
    sort_operands(steps, args, sorted);
    if (steps.problem.grad_input) cut_hidden_gradient(steps, products, args, sorted);
    if (steps.problem.grad_weight) cut_weight_gradient(steps, products, args, sorted);
  }
  if (steps.call[tensor::kGradientWork].data != nullptr || steps.problem.saves_hidden_gradient) {
    steps.launch(kernels::kTallyWork, 1, args);
    steps.has_work_tally = true;
  }
  steps.exact_enabled = &args.room.state->is_exact;
  steps.staircase_is_done = steps.uses_library && sorted.limit > 0;
}

}  // namespace grpojit::head
