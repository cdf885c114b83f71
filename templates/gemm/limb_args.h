// The arguments of the kernel that splits an fp32 matrix into bf16 limbs.
#pragma once

#include "templates/device/basics.h"

namespace grpojit::abi {

// Each destination is a bf16 matrix with aligned rows, or null if it is not wanted. They get zeros
// beyond the source's rows and columns.
struct LimbArgs {
  Field source;
  int rows;
  int columns;
  char* high;
  char* finite_high;  // With 0 for an infinity or NaN, which a low limb must not multiply.
  char* low;
  i64 row_bytes;  // Of the destinations.
};

// The kernel writes whole runs of this many columns.
inline constexpr int kLimbRun = 8;

}  // namespace grpojit::abi
