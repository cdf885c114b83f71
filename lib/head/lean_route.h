#pragma once

#include "lib/head/linear_pipeline.h"

namespace grpojit::head {

// Queues the GEMMs of a lean route: a forward that keeps few of the scores or none, and a backward
// that computes the rest again, a slab of the vocabulary at a time.
void run_lean_route(Steps& steps, Products& products, Saved saved);

}  // namespace grpojit::head
