// The arguments of the kernels that move and convert matrix rows.
#pragma once

#include "templates/head/abi/batch.h"

namespace grpojit::abi {

struct MatrixArgs {
  Batch batch;
  RowList rows;
  Field source;
  Field destination;
  int columns;
  // Since 0 * NaN is NaN, the rows after the list are zeroed: up to a multiple of this, or all of
  // them if it is 0.
  int pad_multiple;
  const float* row_scales;    // Optional.
  const float* common_scale;  // Optional; what the product applies, so the rows must not.
  const int* source_rows;
  bool add;
};

inline constexpr int kColumnSumWidth = 256;

}  // namespace grpojit::abi
