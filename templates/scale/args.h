#pragma once

#include "templates/device/basics.h"

namespace grpojit::abi {

struct ScaleArgs {
  Field gradient;
  Field factor;
  i64 count;
  int blocks;
};

}  // namespace grpojit::abi
