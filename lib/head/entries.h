// The steps for a call with a support or score ids. templates/abi/entries.h says what entries are.
// Each does nothing for a call that has none.
#pragma once

#include "lib/head/products.h"

namespace grpojit::head {

// Whether the entries' logits are read from the fp32 logits of a portable route, which is the dense
// way to take a support. From hidden states they are otherwise dot products.
bool reads_entry_logits(const Problem& problem, Route route);

// Once the batch is prepared. It also finds the entries' logits, unless a GEMM must come first.
void list_entries(Steps& steps);
// `logits` has a row for each of `rows`.
void read_entry_logits(Steps& steps, const abi::RowList& rows, const abi::Field& logits);

// Once the dense statistics are whole: the statistics of the supports, and the outputs from them.
void normalise_over_supports(Steps& steps, const abi::RowList& rows);
// For all tokens, at the end of a forward.
void publish_score_logprobs(Steps& steps);

// Once the rows have their coefficients, and before anything else uses those.
void differentiate_entries(Steps& steps, const abi::RowList& rows);
// `gradient` has a row for each of `rows`, or is laid out like the batch if `rows` is empty.
void patch_entries(Steps& steps, const abi::RowList& rows, const abi::Field& gradient, Slab slab);
// The sparse route's backward, for all tokens.
void gather_gradients(Steps& steps);

}  // namespace grpojit::head
