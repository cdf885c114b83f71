// From the C ABI's one struct of arguments to an operation's own.
#pragma once

#include <absl/functional/function_ref.h>

#include "lib/c/handles.h"

namespace grpojit::c {

// Calls `use`, and then writes the saved state's record back.
absl::Status with_arguments(int32_t operation, const grpojit_args* args,
                            absl::FunctionRef<Status(ArgsRef)> use);

}  // namespace grpojit::c
