// The steps that the chunked and the lean routes share.
#pragma once

#include <algorithm>

#include "lib/head/products.h"

namespace grpojit::head {

// Calls `visit(first, count, turn)` for each part of `total`, and once if that is 0, since even no
// rows have a gradient to write.
template <typename Visit>
void for_each_part(int total, int most, Visit visit) {
  int first = 0;
  do {
    const int count = std::min(most, total - first);
    visit(first, count, Turn{.first = first == 0, .last = first + count == total});
    first += count;
  } while (first < total);
}

template <typename Visit>
void for_each_part(const abi::RowList& rows, int most, Visit visit) {
  for_each_part(rows.limit, most,
                [&](int first, int count, Turn turn) { visit(part_of(rows, first, count), turn); });
}

inline abi::Field floats_at(float* data) { return {.data = reinterpret_cast<char*>(data)}; }

// The live rows, counted on the host if the GEMMs need that and some may be missing.
abi::RowList rows_to_multiply(Steps& steps, Products& products);

// Calls `visit(chunk, turn)` for each chunk of the live rows, after `Steps::cut_chunks`.
template <typename Visit>
void for_each_chunk(Steps& steps, Products& products, const Schedule& chunks, Visit visit) {
  if (steps.buffers.chunk_starts == nullptr)
    return for_each_part(rows_to_multiply(steps, products), chunks.chunk_rows, visit);
  const int count = chunk_count(steps.problem, steps.call.shape, chunks);
  abi::RowList chunk = part_of(steps.live_rows(), 0, chunks.chunk_rows);
  for (int i = 0; i < count; ++i) {
    chunk.bounds = steps.buffers.chunk_starts + i;
    visit(products.narrow(chunk), Turn{.first = i == 0, .last = i + 1 == count});
  }
}

// The statistics and coefficients of all rows. It keeps the columns that `buffers.scores` has room
// for on a fused route.
void forward_all_rows(Steps& steps, Products& products);

// The weight's and the bias's gradients over a slab, from the rows' logit gradient.
void parameter_gradients(Steps& steps, Products& products, const abi::RowList& rows,
                         const abi::RowList& chunk, Slab slab, Turn turn);
WeightShare weight_share(const Steps& steps, const abi::RowList& rows, const abi::RowList& chunk,
                         Slab slab, Turn turn);
void bias_gradient(Steps& steps, const abi::RowList& rows, Slab slab, Turn turn);

}  // namespace grpojit::head
