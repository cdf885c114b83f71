// The arguments of the kernels that make the tuner's inputs and check its outputs.
#pragma once

#include "templates/device/basics.h"

namespace grpojit::abi {

inline constexpr int kScratchBlocks = 1024;

// With numbers that are uniform in [low, high).
struct FillArgs {
  char* data;
  i64 count;
  Element element;  // A model's dtype, or int32.
  float low;
  float high;
  u32 seed;
};

struct HashArgs {
  const u64* words;
  i64 count;
  u64* hashes;  // One for each of kScratchBlocks.
};

}  // namespace grpojit::abi
