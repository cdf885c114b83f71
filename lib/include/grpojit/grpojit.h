// The whole C++ API. Start at `Runtime`, in runtime.h.
#pragma once

#include "grpojit/objective.h"
#include "grpojit/operations.h"
#include "grpojit/plan.h"
#include "grpojit/prefix_tree.h"
#include "grpojit/prewarm.h"
#include "grpojit/runtime.h"
#include "grpojit/status.h"
#include "grpojit/tensor.h"
