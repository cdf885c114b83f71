// The scratch of the matrix library's GEMMs: cuBLASLt's workspace, and the limbs of fp32 operands.
#pragma once

#include "lib/head/plan/schedule.h"

namespace grpojit::head {

// Gives the schedule more than the least scratch, as far as that helps and fits. The route stays,
// and only an fp32 head may get smaller chunks to make room.
void add_product_scratch(Choices& choices, const jit::DeviceInfo& device, const Budget& budget);

struct ProductScratch {
  Buffer library;
  Buffer limbs;  // Empty if fp32 operands are not to be split.
};

ProductScratch divide_product_scratch(const Choices& choices, const Target& target, void* scratch);

}  // namespace grpojit::head
