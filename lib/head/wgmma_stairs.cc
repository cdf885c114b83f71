// The Hopper GEMMs under `gradient_tolerance`. Each is one launch, whose tiles read their own cuts.

#include "lib/head/wgmma_products.h"

namespace grpojit::head {

void WgmmaProducts::hidden_stairs(const abi::StairArgs& stairs, const abi::RowList& sorted) {
  const abi::StairRoom& room = stairs.room;
  const int columns = abi::kMassColumns + stairs.columns();
  abi::ProductArgs args =
      product_args(sorted, {.columns = columns}, matrix_of(room.gradient, sorted.limit, columns),
                   matrix_of(room.weight, columns, stairs.hidden));
  args.row_scales = room.scales;
  args.destination = steps_.grad_input;
  args.finish = abi::Finish::kAlways;
  args.enabled = sorted.total;
  args.cuts = room.hidden_cuts;
  args.band_rows = stairs.band_rows;
  launch(kernels::kHiddenStairs, sorted.limit, stairs.hidden, args);
}

abi::ProductArgs WgmmaProducts::sorted_weight_args(const abi::StairArgs& stairs,
                                                   const abi::RowList& sorted, int columns) {
  abi::ProductArgs args = product_args(
      sorted, {.columns = columns},
      matrix_of(from_column(stairs.room.gradient, abi::kMassColumns), sorted.limit, columns),
      matrix_of(stairs.scaled_inputs, sorted.limit, stairs.hidden));
  args.enabled = sorted.total;
  return args;
}

void WgmmaProducts::weight_probe(const abi::StairArgs& stairs, const abi::RowList& sorted) {
  abi::ProductArgs args = sorted_weight_args(stairs, sorted, stairs.probe_columns());
  args.partial = stairs.room.band;
  args.first_chunk = true;
  // The exact hidden gradient's GEMM, whose room this is, does not run if the probe does.
  args.split = steps_.buffers.split;
  launch(kernels::kWeightStairs, args.columns, stairs.hidden, args);
}

void WgmmaProducts::weight_stairs(const abi::StairArgs& stairs, const WeightShare& share) {
  abi::ProductArgs args = sorted_weight_args(stairs, share.rows, stairs.columns());
  aim_weight_product(share, args);
  args.partial = share.sums;
  args.store = holds_whole_packs(share.destination, abi::Element::kBF16);
  args.cuts = stairs.room.weight_cuts;
  args.row_ids = stairs.room.ids;
  launch(kernels::kWeightStairs, args.columns, stairs.hidden, args);
}

}  // namespace grpojit::head
