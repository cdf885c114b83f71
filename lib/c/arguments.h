// From the C ABI's one struct of arguments to the library's.
#pragma once

#include <absl/functional/function_ref.h>

#include "lib/c/handles.h"

namespace grpojit::c {

// Where each tensor lies in grpojit_args.
inline constexpr size_t kTensorOffsets[] = {
#define GRPOJIT_OFFSET(id, name, ...) offsetof(grpojit_args, name),
    GRPOJIT_EVERY_TENSOR(GRPOJIT_OFFSET)
#undef GRPOJIT_OFFSET
};

ConstTensor view(const grpojit_tensor& tensor);

// Calls `use`, and then writes the saved state's record back.
absl::Status with_arguments(int32_t operation, const grpojit_args* given,
                            absl::FunctionRef<absl::Status(const Arguments&)> use);

}  // namespace grpojit::c
