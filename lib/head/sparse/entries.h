// The steps for a call with a support or score ids. templates/head/abi/entries.h says what entries
// are.
#pragma once

#include "lib/head/run/steps.h"

namespace grpojit::head {

// Once the batch is prepared. It also finds the entries' logits, unless a GEMM must come first.
void list_entries(Steps& steps);
// From the current rows' fp32 logits, if the route takes them that way.
void read_entry_logits(Steps& steps);

// Those of `rows` that the first GEMM must take.
abi::RowList dense_rows_of(Steps& steps, const abi::RowList& rows);
void list_dense_rows(Steps& steps);

// Once the chunk's dense statistics are whole: those of its supports, and the outputs from them.
void normalise_over_supports(Steps& steps);
// For all tokens, at the end of a forward.
void publish_score_logprobs(Steps& steps);

// Once the chunk has its coefficients, and before anything else uses those.
void differentiate_entries(Steps& steps);
// These write the entries over their columns of a dense logit gradient.
void patch_entries(Steps& steps);
void patch_callers_gradient(Steps& steps);
// After the GEMMs of all the rows that are not sparse.
void add_sparse_gradients(Steps& steps);

}  // namespace grpojit::head
