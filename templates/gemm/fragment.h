// A thread's part of a tile of a product. Epilogues see the tile only through this.
#pragma once

#include "templates/device/cuda/team.h"
#include "templates/device/cuda/tensor_copy.h"
#include "templates/device/tile_layout.h"

namespace grpojit::kernel {

struct Fragment : FragmentLayout {
  static constexpr int kPerRow = spec::kTileColumns / kLanesPerRow;
  static constexpr int kBoxes = spec::kTileColumns / kBoxSide;
  static constexpr int kPerBox = kPerRow / kBoxes;
  static constexpr int kFloatBoxes = spec::kTileColumns / kFloatBoxColumns;
  static constexpr int kPerFloatBox = kRows * kPerRow / kFloatBoxes;  // Over both rows.

  float values[kRows * kPerRow];
  int warp_row;
  int tile_column;
  u32 staging;

  float& at(int r, int i) { return values[register_of(r, i)]; }
  int row(int r) const { return warp_row + row_offset(lane_index(), r); }
  int first_column() const { return tile_column + lane_offset(lane_index()); }
  int column(int i) const { return first_column() + column_offset(i); }
  bool leads_row() const { return lane_index() % kLanesPerRow == 0; }

  // Rounds one box's columns to bf16, into a buffer in shared memory. The whole warp calls it. With
  // `scales`, each row is multiplied by its power of two, which is cheaper after the rounding.
  GRPOJIT_INLINE void stage(u32 buffer, int box, const float* scales = nullptr) {
    const int lane = lane_index();
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int i = box * kPerBox + quarter * 4;
      const auto pair = [&](int r, int j) {
        u32 word = round_pair(at(r, j), at(r, j + 1), BFloat16{});
        if (scales != nullptr) {
          asm("mul.rn.bf16x2 %0, %0, %1;"
              : "+r"(word)
              : "r"(round_pair(scales[r], scales[r], BFloat16{})));
        }
        return word;
      };
      // Lane l gives the address of row l % 16, in the left or right 16 bytes, swizzled.
      const u32 address = buffer + lane % 16 * 128 + ((quarter * 2 + lane / 16) ^ lane % 8) * 16;
      asm volatile(
          "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
          "r"(pair(0, i)), "r"(pair(1, i)), "r"(pair(0, i + 2)), "r"(pair(1, i + 2))
          : "memory");
    }
  }

  // Starts storing one box's columns in bf16. The whole warp calls it, for each box in turn.
  GRPOJIT_INLINE void store(const TensorMap& map, int box, const float* scales = nullptr) {
    const u32 buffer = staging + box % 2 * kStoreBoxBytes;
    if (lane_index() == 0) wait_for_stores<1>();
    __syncwarp();
    stage(buffer, box, scales);
    fence_for_copies();
    __syncwarp();
    if (lane_index() == 0) store_box(map, tile_column + box * kBoxSide, warp_row, buffer);
  }

  // Starts storing one box of a warp's part of a tile in fp32, or adding it to what is there. The
  // whole warp calls it, for each box in turn, with that box's registers.
  GRPOJIT_INLINE static void store_float_box(const TensorMap& map, bool add, int warp_row,
                                             int tile_column, u32 staging, int box,
                                             const float* values) {
    const int lane = lane_index();
    const u32 buffer = staging + box % 2 * kStoreBoxBytes;
    if (lane == 0) wait_for_stores<1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPerFloatBox / kRows; i += 2) {
      // The swizzle moves each 16 bytes of a row by the row's number among eight.
      const u32 byte = (lane_offset(lane) + column_offset(i)) * sizeof(float);
      const u32 swizzled = byte ^ row_offset(lane, 0) * 16;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        asm volatile(
            "st.shared.v2.f32 [%0], {%1, %2};" ::"r"(buffer + row_offset(lane, r) * 128 + swizzled),
            "f"(values[register_of(r, i)]), "f"(values[register_of(r, i + 1)])
            : "memory");
      }
    }
    fence_for_copies();
    __syncwarp();
    const int column = tile_column + box * kFloatBoxColumns;
    if (lane == 0 && add) add_box(map, column, warp_row, buffer);
    if (lane == 0 && !add) store_box(map, column, warp_row, buffer);
  }

  GRPOJIT_INLINE void store_floats(const TensorMap& map, bool add) const {
#pragma unroll
    for (int box = 0; box < kFloatBoxes; ++box)
      store_float_box(map, add, warp_row, tile_column, staging, box, values + box * kPerFloatBox);
  }
};

}  // namespace grpojit::kernel
