// The route that serves any device, dtype, head size and alignment.
#pragma once

#include "lib/attention/call.h"

namespace grpojit::attention {

extern const op::FamilyInfo kPortableFamily;

void list_portable_steps(const Call& call, op::Plan& plan);

}  // namespace grpojit::attention
