// Tiles in shared memory, and a warpgroup's products of them. A product is only started here: its
// registers may be touched again after an `mma_wait`.
#pragma once

#include "templates/attention/sm90/args.h"
#include "templates/device/cuda/tensor_copy.h"
#include "templates/device/cuda/wgmma_forms.h"
#include "templates/device/team.h"

namespace grpojit::kernel {

inline constexpr int kHeadSize = spec::kHeadSize;
inline constexpr int kValueSize = spec::kValueSize;
inline constexpr int kSwizzleBytes = kBoxSide * 2;

// Panels of 64 columns, one after another, each with the 128-byte swizzle.
template <int kRows, int kColumns>
struct alignas(1024) Tile {
  static constexpr int kPanelBytes = kRows * kSwizzleBytes;
  static constexpr int kBytes = kRows * kColumns * 2;

  char bytes[kBytes];

  static constexpr int offset(int row, int column) {
    return column / kBoxSide * kPanelBytes + row * kSwizzleBytes + column % kBoxSide * 2;
  }

  GRPOJIT_INLINE void load(const TensorMap& map, int token, int head, Barrier full) {
#pragma unroll
    for (int column = 0; column < kColumns; column += kBoxSide) {
#pragma unroll
      for (int row = 0; row < kRows; row += kBoxSide)
        load_box(shared_address(bytes) + offset(row, column), map, column, token + row, head, full);
    }
  }

  GRPOJIT_INLINE static void prefetch(const TensorMap& map, int token, int head) {
#pragma unroll
    for (int column = 0; column < kColumns; column += kBoxSide) {
#pragma unroll
      for (int row = 0; row < kRows; row += kBoxSide) prefetch_box(map, column, token + row, head);
    }
  }

  // Describes an operand that starts `moved` and `fixed` bytes in; the second is a constant. A
  // transposed one has the product's k axis down its rows.
  template <bool kTransposed>
  GRPOJIT_INLINE u64 descriptor(int moved, int fixed) const {
    constexpr u32 kBetweenPanels = kTransposed ? kPanelBytes >> 4 : 1;
    const u32 low = (((shared_address(bytes) + moved) & 0x3ffff) >> 4) +
                    ((fixed >> 4) + (kBetweenPanels << 16));
    return (operand_descriptor<kTransposed>(0, 0) & ~u64{0xffffffff}) | low;
  }

  // For stmatrix: this lane's part of 16 rows and 16 columns.
  GRPOJIT_INLINE u32 lane_address(int row, int column) const {
    const int lane = lane_index();
    return shared_address(bytes) +
           (offset(row + lane % 16, column + lane / 16 * 8) ^ lane % 8 * 16);
  }
};

// A warpgroup's 64 rows, in `FragmentLayout`.
template <int kColumns>
struct Sums : FragmentLayout {
  static constexpr int kPerRow = kColumns / kLanesPerRow;

  float values[kColumns / 2];

  float& at(int r, int i) { return values[register_of(r, i)]; }
  GRPOJIT_INLINE void pin() { pin_registers(values); }
  GRPOJIT_INLINE void clear() {
#pragma unroll
    for (float& value : values) value = 0;
  }
};

// The same in 16 bits, as the left operand of another product.
template <int kColumns>
struct Rounded {
  u32 words[kColumns / 4];

  GRPOJIT_INLINE void round(const Sums<kColumns>& sums) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i)
      words[i] = round_pair(sums.values[2 * i], sums.values[2 * i + 1], spec::Input{});
    pin_registers(words);
  }

  template <int kRows>
  GRPOJIT_INLINE void store(Tile<kRows, kColumns>& tile, int warp_row) const {
#pragma unroll
    for (int i = 0; i < kColumns / 4; i += 4) {
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       tile.lane_address(warp_row, i * 4)),
                   "r"(words[i]), "r"(words[i + 1]), "r"(words[i + 2]), "r"(words[i + 3])
                   : "memory");
    }
  }
};

// d = a bᵀ, for the 64 rows of `a` from `row`.
template <int kColumns, int kRows, int kDepth>
GRPOJIT_INLINE void start_dots(Sums<kColumns>& d, const Tile<kRows, kDepth>& a, int row,
                               const Tile<kColumns, kDepth>& b) {
  mma_begin();
#pragma unroll
  for (int k = 0; k < kDepth; k += kMmaDepth) {
    const u64 left = a.template descriptor<false>(row * kSwizzleBytes, a.offset(0, k));
    const u64 right = b.template descriptor<false>(0, b.offset(0, k));
    if (k == 0) mma_from_shared<spec::Input, kColumns, false, false>(d.values, left, right);
    if (k > 0) mma_from_shared<spec::Input, kColumns, true, false>(d.values, left, right);
  }
  mma_commit();
}

// d += a b.
template <int kColumns, int kDepth>
GRPOJIT_INLINE void start_adding(Sums<kColumns>& d, const Rounded<kDepth>& a,
                                 const Tile<kDepth, kColumns>& b) {
  constexpr int kWidth = kColumns % 128 == 0 ? 128 : 64;
  d.pin();
  mma_begin();
#pragma unroll
  for (int k = 0; k < kDepth; k += kMmaDepth) {
#pragma unroll
    for (int column = 0; column < kColumns; column += kWidth) {
      mma_from_registers<spec::Input, kWidth, true, true>(
          d.values + column / 2, a.words + k / 4,
          b.template descriptor<true>(0, b.offset(k, column)));
    }
  }
  mma_commit();
}

// d = aᵀ b, for the columns of `b` from `column`.
template <int kColumns, int kDepth, int kAllColumns>
GRPOJIT_INLINE void start_transposed(Sums<kColumns>& d, const Tile<kDepth, kBoxSide>& a,
                                     const Tile<kDepth, kAllColumns>& b, int column) {
  mma_begin();
#pragma unroll
  for (int k = 0; k < kDepth; k += kMmaDepth) {
    const u64 left = a.template descriptor<true>(0, a.offset(k, 0));
    const u64 right = b.template descriptor<true>(b.offset(0, column), b.offset(k, 0));
    if (k == 0) mma_from_shared<spec::Input, kColumns, false, true>(d.values, left, right);
    if (k > 0) mma_from_shared<spec::Input, kColumns, true, true>(d.values, left, right);
  }
  mma_commit();
}

}  // namespace grpojit::kernel
