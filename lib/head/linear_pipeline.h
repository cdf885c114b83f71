#pragma once

#include "lib/head/products.h"

namespace grpojit::head {

// What a backward call finds in its saved state.
enum class Saved : uint8_t { kNothing, kStatistics, kScores, kHiddenGradient };

// Queues the GEMMs of a linear operation, once its batch is prepared.
void run_products(Steps& steps, Products& products, Saved saved);

}  // namespace grpojit::head
