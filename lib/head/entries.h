// The steps for a call with a support or score ids. templates/abi/entries.h says what entries are.
// Each does nothing for a call that has none.
#pragma once

#include "lib/head/products.h"

namespace grpojit::head {

// Once the batch is prepared. It also finds the entries' logits, unless a GEMM must come first.
void list_entries(Steps& steps);
// `logits` has a row for each of `rows`.
void read_entry_logits(Steps& steps, const abi::RowList& rows, const abi::Field& logits);

// Those of `rows` that the first GEMM must take.
abi::RowList dense_rows(Steps& steps, Products& products, const abi::RowList& rows);

// Once the dense statistics are whole: the statistics of the supports, and the outputs from them.
void normalise_over_supports(Steps& steps, const abi::RowList& rows);
// For all tokens, at the end of a forward.
void publish_score_logprobs(Steps& steps);

// Once the rows have their coefficients, and before anything else uses those.
void differentiate_entries(Steps& steps, const abi::RowList& rows);
// `gradient` has a row for each of `rows`, or is laid out like the batch if `rows` is empty.
void patch_entries(Steps& steps, const abi::RowList& rows, const abi::Field& gradient, Slab slab);
// The gradients of the sparse rows, after the GEMMs of all the others.
void gather_gradients(Steps& steps);

}  // namespace grpojit::head
