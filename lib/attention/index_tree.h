#pragma once

#include "lib/op/tensor_checker.h"
#include "templates/attention/args.h"

namespace grpojit::attention {

// Checks a `tree_index` tensor, and finds its parts.
abi::TreeIndex take_index(op::TensorChecker& checker, const op::Named& index, int tokens);

}  // namespace grpojit::attention
