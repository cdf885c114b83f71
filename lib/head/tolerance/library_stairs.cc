// The matrix library's GEMMs under `gradient_tolerance`: the host reads the cuts, and multiplies
// one rectangle for each band.

#include <algorithm>

#include "lib/head/run/library_products.h"
#include "lib/head/tolerance/staircase.h"

namespace grpojit::head {
namespace library {
namespace {

void hidden_stairs(Steps& steps, const abi::StairArgs& stairs, const abi::RowList& sorted) {
  const abi::StairRoom& room = stairs.room;
  const int bands = abi::ceil_div(sorted.limit, stairs.band_rows);
  const std::vector<int> cuts = steps.read_back(room.hidden_cuts, bands);
  for (int band = 0, next = 1; band < bands; band = next++) {
    while (next < bands && cuts[next] == cuts[band]) ++next;
    const int first = band * stairs.band_rows;
    const int rows = std::min(next * stairs.band_rows, sorted.limit) - first;
    multiply(steps,
             {.a = matrix_of(from_row(room.gradient, first), rows, cuts[band]),
              .b = matrix_of(room.weight, cuts[band], stairs.hidden),
              .out = matrix_of(from_row(steps.field(kHiddenSums), first), rows, stairs.hidden)});
  }
  scatter_hidden_sums(steps, sorted, room.scales);
}

// Some sorted columns' weight gradient from their first `rows` rows, into the room's `band`.
void multiply_band(Steps& steps, const abi::StairArgs& stairs, Slab band, int rows,
                   const float* scalars) {
  const abi::Field gradient = from_column(stairs.room.gradient, abi::kMassColumns + band.first);
  multiply(steps,
           {.a = matrix_of(gradient, rows, band.columns),
            .transpose_a = true,
            .b = matrix_of(stairs.scaled_inputs, rows, stairs.hidden),
            .out = matrix_of(stairs.room.band, band.columns, stairs.hidden),
            .scalars = scalars},
           gemm::ExactOperand::kB);
}

void weight_probe(Steps& steps, const abi::StairArgs& stairs, const abi::RowList& sorted) {
  multiply_band(steps, stairs, {.columns = stairs.probe_columns()}, sorted.limit, nullptr);
}

void weight_stairs(Steps& steps, const abi::StairArgs& stairs, const abi::RowList& /*sorted*/) {
  const WeightShare share = weight_share(steps);
  const std::vector<int> cuts = steps.read_back(stairs.room.weight_cuts, stairs.groups());
  write_weight_gradient(steps, [&](const abi::Field& out, const float* scalars) {
    for (int first = 0; first < stairs.groups(); first += stairs.band_groups) {
      const int groups = std::min(stairs.band_groups, stairs.groups() - first);
      const int rows = std::ranges::max(std::span(cuts).subspan(first, groups));
      if (rows == 0 && share.add) continue;
      const Slab band{.first = first * abi::kGroupColumns, .columns = groups * abi::kGroupColumns};
      multiply_band(steps, stairs, band, rows, scalars);
      steps.launch(kernels::kScatterBand, band.columns,
                   {.band = rows > 0 ? stairs.room.band : abi::Field{},
                    .ids = stairs.room.ids + band.first,
                    .destination = out,
                    .hidden = stairs.hidden,
                    .add = share.add});
    }
  });
}

}  // namespace
}  // namespace library

constexpr StairProducts kLibraryStairs{library::hidden_stairs, library::weight_probe,
                                       library::weight_stairs};

}  // namespace grpojit::head
