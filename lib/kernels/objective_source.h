// From an objective's form to the source that defines it.
#pragma once

#include "lib/kernels/source_builder.h"

namespace grpojit::kernels {

// Defines `spec::<name>` as the objective's type.
void add_objective(SourceBuilder& source, std::string_view name, const ObjectiveForm& form);

}  // namespace grpojit::kernels
