// The scratch of the matrix library's GEMMs: cuBLASLt's workspace, and the terms of fp32 operands.
#pragma once

#include "lib/head/planner.h"

namespace grpojit::head {

// Gives the planner's schedule more than the least scratch, as far as that helps and fits. The
// route stays, and only an fp32 head may get smaller chunks to make room.
Schedule with_product_scratch(const Call& call, const jit::DeviceInfo& device, const Budget& budget,
                              Schedule schedule);

struct ProductScratch {
  Buffer library;
  Buffer terms;  // Empty if fp32 operands are not to be split.
};

ProductScratch divide_product_scratch(const Call& call, const Target& target,
                                      const Schedule& schedule, const Buffers& buffers);

}  // namespace grpojit::head
