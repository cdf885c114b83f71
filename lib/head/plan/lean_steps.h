// The lean routes, which have no room for all the scores, and compute them again in slabs.
#pragma once

#include "lib/head/plan/step_list.h"

namespace grpojit::head {

// For a call with a gradient: its forward, unless that has run, and its backward.
void list_lean_steps(StepList& list);

}  // namespace grpojit::head
