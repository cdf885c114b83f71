// Holds results to the tolerances of docs/numerics.md.
#pragma once

#include <absl/status/status.h>

#include "tools/case/array.h"

namespace grpojit::tools {

struct Comparison {
  std::string name;
  double error = 0;  // For a gradient or attention's output, relative in norm; else the worst.
  double tolerance = 0;
  std::string mismatch;  // Set if the two cannot be compared.

  bool passed() const { return mismatch.empty() && error <= tolerance; }
  std::string text() const;
};

// One comparison for each expected array. `model_dtype` is that of the logits or hidden states.
std::vector<Comparison> compare(const Arrays& results, const Arrays& expected, DType model_dtype);
// Fails with the first that did not pass.
absl::Status check_close(const Arrays& results, const Arrays& expected, DType model_dtype);

}  // namespace grpojit::tools
