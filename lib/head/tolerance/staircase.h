// The steps by which `gradient_tolerance` leaves work out of a chunk's two gradient GEMMs.
#pragma once

#include "lib/head/run/steps.h"

namespace grpojit::head {

// Once the chunk's logit gradient is packed. It tells the exact GEMMs whether they are still
// needed.
void multiply_staircase(Steps& steps);

// The two GEMMs over the sorted operands, each as far as its cuts. The probe is the first columns'
// whole weight gradient, into the room's `band`.
struct StairProducts {
  using Product = void (*)(Steps& steps, const abi::StairArgs& stairs, const abi::RowList& sorted);

  Product hidden;
  Product weight_probe;
  Product weight;
};

extern const StairProducts kLibraryStairs, kWgmmaStairs;

}  // namespace grpojit::head
