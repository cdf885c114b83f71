// The two gradient GEMMs over sorted operands, in which each stack of tiles ends at its own cut.
#pragma once

#include "templates/head/abi/staircase.h"
#include "templates/head/fused/gradient_epilogues.h"

namespace grpojit::kernel {

template <typename Fragment>
struct HiddenStairsEpilogue : HiddenGradientEpilogue<Fragment> {
  using HiddenGradientEpilogue<Fragment>::HiddenGradientEpilogue;
  // The longest tiles come first, so the last wave is short without it.
  static constexpr bool kSplits = false;

  static int k_end(const ProductArgs& args, int first_row, int /*k*/) {
    return args.cuts[first_row / args.band_rows];
  }
};

// Its rows are sorted columns of the vocabulary, and each is stored at its id. Without cuts and ids
// it is the probe.
template <typename Fragment>
struct WeightStairsEpilogue : GradientEpilogue<Fragment> {
  using Base = GradientEpilogue<Fragment>;
  using Whole = WeightGradientEpilogue<Fragment>;
  static constexpr bool kTransposeA = true;
  // Only the probe, which has few tiles, is given room for it.
  static constexpr bool kSplits = true;

  static Extent extent(const ProductArgs& args) { return Whole::extent(args); }

  static int k_end(const ProductArgs& args, int first_row, int k) {
    static_assert(2 * spec::kTileRows == 4 * kGroupColumns);
    if (args.cuts == nullptr) return k;
    const int4 cuts = reinterpret_cast<const int4*>(args.cuts)[first_row / (4 * kGroupColumns)];
    return larger(larger(cuts.x, cuts.y), larger(cuts.z, cuts.w));
  }

  bool finished;
  int id;  // Of the warp's row whose number is this lane's, modulo 16; or -1.

  GRPOJIT_INLINE WeightStairsEpilogue(const ProductArgs& args, const Extent& extent,
                                      const Fragment& fragment)
      : finished(Whole::finishes(args)), id(fragment.warp_row + lane_index() % kStoreBoxRows) {
    if (id >= extent.m) id = -1;
    if (id >= 0 && args.row_ids != nullptr) id = args.row_ids[id];
  }

  // Goes through shared memory, so that eight lanes write a whole cache line of a row.
  GRPOJIT_INLINE void scatter_in_lines(const ProductArgs& args, const Extent& extent,
                                       Fragment& fragment) const {
    constexpr int kPasses = kStoreBoxRows / 4;
    const int pack = lane_index() % 8;
    int ids[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      ids[pass] = __shfl_sync(kAllLanes, id, pass * 4 + lane_index() / 8);
#pragma unroll
    for (int box = 0; box < Fragment::kBoxes; ++box) {
      const u32 buffer = fragment.staging + box % 2 * kStoreBoxBytes;
      fragment.stage(buffer, box);
      __syncwarp();
      const int column = fragment.tile_column + box * kBoxSide + pack * 8;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = pass * 4 + lane_index() / 8;
        uint4 words;
        asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                     : "r"(buffer + row * 128 + (pack ^ row % 8) * 16)
                     : "memory");
        if (ids[pass] >= 0 && column < extent.n)
          __stcs(reinterpret_cast<uint4*>(args.destination.row(ids[pass])) + column / 8, words);
      }
    }
  }

  GRPOJIT_INLINE void finish(const ProductArgs& args, const Extent& extent, Fragment& fragment) {
    int ids[Fragment::kRows];
#pragma unroll
    for (int r = 0; r < Fragment::kRows; ++r) {
      ids[r] = __shfl_sync(kAllLanes, id, fragment.row(r) - fragment.warp_row);
      if (args.add_partial) Base::add_partial_row(args, extent, fragment, r, ids[r]);
    }
    if (finished && args.store) return scatter_in_lines(args, extent, fragment);
    const Field& field = finished ? args.destination : args.partial;
#pragma unroll
    for (int r = 0; r < Fragment::kRows; ++r) {
      if (ids[r] >= 0) Base::store_row(field, field.row(ids[r]), extent, fragment, r);
    }
  }
};

}  // namespace grpojit::kernel
