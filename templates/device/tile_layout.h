// Where the elements of a product's tile lie. The tests check these on the host.
#pragma once

#include "templates/device/basics.h"

namespace grpojit::abi {

// An encoded CUtensorMap.
struct alignas(128) TensorMap {
  u64 opaque[16];
};

// Operands are read in square boxes whose rows are one 128-byte swizzle wide.
inline constexpr int kBoxSide = 64;
inline constexpr int kBoxBytes = kBoxSide * kBoxSide * 2;
// Each warp stores its own rows, through two buffers.
inline constexpr int kStoreBoxRows = 16;
inline constexpr int kStoreBoxBytes = kStoreBoxRows * kBoxSide * 2;
inline constexpr int kFloatBoxColumns = kBoxSide / 2;  // The same bytes in fp32.

// A warp has 16 rows. Each thread has two of them, and of each it has a pair of neighbouring
// columns out of every eight; four lanes share a row. Both wgmma and a 16x256b load from tensor
// memory leave registers so.
struct FragmentLayout {
  static constexpr int kRows = 2;
  static constexpr int kLanesPerRow = 4;

  // `r` is one of the thread's rows, and `i` one of its columns.
  static constexpr int register_of(int r, int i) { return i / 2 * 4 + r * 2 + i % 2; }
  static constexpr int row_offset(int lane, int r) { return lane / kLanesPerRow + r * 8; }
  static constexpr int lane_offset(int lane) { return lane % kLanesPerRow * 2; }
  static constexpr int column_offset(int i) { return i / 2 * 8 + i % 2; }
};

inline constexpr int kMmaDepth = 16;

namespace tcgen05 {

// Row r of an accumulator is lane r of tensor memory, and warp w reaches only the 32 lanes from
// 32 (w % 4). Two warps share those, 16 each.
constexpr int first_row_of(int warp) { return warp % 4 * 32 + warp / 4 * kStoreBoxRows; }

constexpr u32 tensor_address(u32 base, int lane, int column) {
  return base + (static_cast<u32>(lane) << 16) + column;
}

// Of a kind::f16 product with bf16 operands whose k runs along their rows, and an fp32 result.
constexpr u32 instruction_descriptor(u32 rows, u32 columns) {
  constexpr u32 kResultFp32 = 1;
  constexpr u32 kOperandBf16 = 1;
  return kResultFp32 << 4 | kOperandBf16 << 7 | kOperandBf16 << 10 | columns >> 3 << 17 |
         rows >> 4 << 24;
}

// Of slice `step`, kMmaDepth deep, of swizzled boxes that lie one after another from `address`.
constexpr u64 operand_descriptor(u32 address, int step) {
  constexpr u64 kUnusedLeadingOffset = 1;
  constexpr u64 kBetweenEightRows = 8 * kBoxSide * 2 >> 4;
  constexpr u64 kVersion = 1;
  constexpr u64 kSwizzle128 = 2;
  const u64 start = ((address & 0x3ffff) + step * kMmaDepth * 2) >> 4;
  return start | kUnusedLeadingOffset << 16 | kBetweenEightRows << 32 | kVersion << 46 |
         kSwizzle128 << 61;
}

}  // namespace tcgen05
}  // namespace grpojit::abi
