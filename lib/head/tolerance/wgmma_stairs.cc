// The Hopper GEMMs under `gradient_tolerance`. Each is one launch, whose tiles read their own cuts.

#include "lib/head/run/wgmma_products.h"
#include "lib/head/tolerance/staircase.h"

namespace grpojit::head {
namespace wgmma {
namespace {

void hidden_stairs(Steps& steps, const abi::StairArgs& stairs, const abi::RowList& sorted) {
  const abi::StairRoom& room = stairs.room;
  const int columns = abi::kMassColumns + stairs.columns();
  abi::ProductArgs args =
      product_args(steps, sorted, matrix_of(room.gradient, sorted.limit, columns),
                   matrix_of(room.weight, columns, stairs.hidden));
  args.columns = columns;
  args.row_scales = room.scales;
  args.destination = steps.grad_input;
  args.finish = abi::Finish::kAlways;
  args.enabled = sorted.total;
  args.cuts = room.hidden_cuts;
  args.band_rows = stairs.band_rows;
  launch(steps, kernels::kHiddenStairs, sorted.limit, stairs.hidden, args);
}

abi::ProductArgs sorted_weight_args(Steps& steps, const abi::StairArgs& stairs,
                                    const abi::RowList& sorted, int columns) {
  abi::ProductArgs args = product_args(
      steps, sorted,
      matrix_of(from_column(stairs.room.gradient, abi::kMassColumns), sorted.limit, columns),
      matrix_of(stairs.scaled_inputs, sorted.limit, stairs.hidden));
  args.columns = columns;
  args.enabled = sorted.total;
  return args;
}

void weight_probe(Steps& steps, const abi::StairArgs& stairs, const abi::RowList& sorted) {
  abi::ProductArgs args = sorted_weight_args(steps, stairs, sorted, stairs.probe_columns());
  args.partial = stairs.room.band;
  args.first_chunk = true;
  // The exact hidden gradient's GEMM, whose room this is, does not run if the probe does.
  args.split = split_room(steps);
  launch(steps, kernels::kWeightStairs, args.columns, stairs.hidden, args);
}

void weight_stairs(Steps& steps, const abi::StairArgs& stairs, const abi::RowList& sorted) {
  abi::ProductArgs args = sorted_weight_args(steps, stairs, sorted, stairs.columns());
  aim_weight_product(steps, args);
  args.store = holds_whole_packs(args.destination, abi::Element::kBF16);
  args.cuts = stairs.room.weight_cuts;
  args.row_ids = stairs.room.ids;
  launch(steps, kernels::kWeightStairs, args.columns, stairs.hidden, args);
}

}  // namespace
}  // namespace wgmma

constexpr StairProducts kWgmmaStairs{wgmma::hidden_stairs, wgmma::weight_probe,
                                     wgmma::weight_stairs};

}  // namespace grpojit::head
