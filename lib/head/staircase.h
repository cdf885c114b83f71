// The steps by which `gradient_tolerance` leaves work out of a chunk's two gradient GEMMs.
#pragma once

#include "lib/head/products.h"

namespace grpojit::head {

// `active` are the rows of `chunk` whose logit gradient is packed and ready. Returns true if the
// exact GEMMs are no longer needed. Where only the device knows, it returns false, and they find
// out for themselves.
bool run_staircase(Steps& steps, Products& products, const abi::RowList& active,
                   const abi::RowList& chunk, Turn turn);

}  // namespace grpojit::head
