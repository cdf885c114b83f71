// Checks the settings of a call. settings.cc also holds their names, for `set_option`.
#pragma once

#include <absl/status/status.h>

#include "grpojit/objective.h"
#include "lib/schema/names.h"

namespace grpojit {

absl::Status check_settings(const LogitTransform& transform);
absl::Status check_settings(const Objective& objective);

Names option_names();

}  // namespace grpojit
