// From an objective's form to the source that defines it.
#pragma once

#include "lib/op/source_builder.h"
#include "lib/schema/objective_form.h"

namespace grpojit::head {

// Defines `spec::<name>` as the objective's type.
void add_objective(op::SourceBuilder& source, std::string_view name, const ObjectiveForm& form);

}  // namespace grpojit::head
