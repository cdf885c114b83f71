#pragma once

#include "templates/device/portability.h"
#include "templates/objective/args.h"

namespace grpojit::kernel {

// Where a one-pass kernel gets a row's coefficients when they were known before it began.
// `Objective` is the other such source.
struct StoredCoefficients {
  using Inputs = Coefficients;

  static constexpr int kOperands = 0;

  static Inputs fetch(const Batch& batch, int index, const Token& /*token*/) {
    return batch.coefficients[index];
  }
  static Inputs assemble(const Batch& /*batch*/, const Loss& /*loss*/, const Inputs& fetched,
                         const float* /*operands*/) {
    return fetched;
  }
  static Inputs load(const Batch& batch, const Loss& /*loss*/, int index, const Token& /*token*/) {
    return batch.coefficients[index];
  }
  static Coefficients apply(const Batch& /*batch*/, const Loss& /*loss*/, int /*index*/,
                            const Inputs& inputs, const RowStatistics& /*row*/, bool /*publish*/) {
    return inputs;
  }
};

}  // namespace grpojit::kernel
