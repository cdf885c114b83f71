// Presents a call of the head to the tuner.
#pragma once

#include "lib/head/planner.h"
#include "lib/tune/request.h"

namespace grpojit::tune {

// It points to `call` and `schedule`, and reads only the call's settings.
Request request_for(const head::Call& call, const head::Schedule& schedule,
                    const head::Budget& budget, Autotune autotune, jit::Device& device,
                    const Launch& launch);

}  // namespace grpojit::tune
