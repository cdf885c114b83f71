// The families behind `gradient_tolerance`.
#pragma once

#include "lib/kernels/family.h"

namespace grpojit::kernels {

decltype(specialise) specialise_staircase;
decltype(configs_of) staircase_configs;
decltype(configs_of) stair_product_configs;

}  // namespace grpojit::kernels
