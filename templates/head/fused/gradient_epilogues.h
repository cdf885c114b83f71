// The epilogues of the two gradient products. Either may add to fp32 partial sums, and then
// writes those back or writes the finished gradient.
#pragma once

#include "templates/device/cuda/team.h"
#include "templates/device/cuda/tensor_copy.h"
#include "templates/gemm/tile_order.h"
#include "templates/head/abi/product.h"

namespace grpojit::kernel {

GRPOJIT_INLINE bool holds_aligned_pairs(const Field& field) {
  const u64 all = reinterpret_cast<u64>(field.data) | field.sequence_stride | field.position_stride;
  return all % (2 * element_bytes(field.element)) == 0;
}

// The hidden size is a multiple of 8, so a pair of columns is inside it or outside as one.
template <typename Fragment>
struct GradientEpilogue {
  using Args = ProductArgs;
  static constexpr bool kTransposeB = true;
  static constexpr int kRows = Fragment::kRows;

  static bool is_enabled(const ProductArgs& args) {
    return args.enabled == nullptr || *args.enabled > 0;
  }

  GRPOJIT_INLINE static void prefetch_partial(const ProductArgs& args, const Extent& extent,
                                              const Fragment& fragment) {
    if (!args.add_partial) return;
    constexpr int kLine = 32;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (fragment.row(r) >= extent.m) continue;
      const auto* row = reinterpret_cast<const float*>(args.partial.row(fragment.row(r)));
#pragma unroll
      for (int line = 0; line < spec::kTileColumns / kLine; line += Fragment::kLanesPerRow) {
        const int column =
            fragment.tile_column + (line + lane_index() % Fragment::kLanesPerRow) * kLine;
        if (column < extent.n) prefetch_to_l2(row + column);
      }
    }
  }

  template <bool kPairs>
  GRPOJIT_INLINE static void add_row(const float* row, int left, Fragment& fragment, int r) {
    float2 parts[Fragment::kPerRow / 2];
#pragma unroll
    for (int i = 0; i < Fragment::kPerRow; i += 2) {
      const float* address = row + Fragment::column_offset(i);
      parts[i / 2] = {};
      if (Fragment::column_offset(i) >= left) continue;
      parts[i / 2] =
          kPairs ? *reinterpret_cast<const float2*>(address) : float2{address[0], address[1]};
    }
#pragma unroll
    for (int i = 0; i < Fragment::kPerRow; i += 2) {
      fragment.at(r, i) += parts[i / 2].x;
      fragment.at(r, i + 1) += parts[i / 2].y;
    }
  }

  // An `index` below 0 stands for no row.
  GRPOJIT_INLINE static void add_partial_row(const ProductArgs& args, const Extent& extent,
                                             Fragment& fragment, int r, int index) {
    const auto* row =
        reinterpret_cast<const float*>(args.partial.row(index)) + fragment.first_column();
    const int left = index >= 0 ? extent.n - fragment.first_column() : 0;
    if (holds_aligned_pairs(args.partial)) return add_row<true>(row, left, fragment, r);
    add_row<false>(row, left, fragment, r);
  }

  GRPOJIT_INLINE static void add_from_partial(const ProductArgs& args, const Extent& extent,
                                              Fragment& fragment) {
    if (!args.add_partial) return;
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      add_partial_row(args, extent, fragment, r, fragment.row(r) < extent.m ? fragment.row(r) : -1);
  }

  template <typename T, bool kPairs>
  GRPOJIT_INLINE static void store_row_as(char* row, int left, Fragment& fragment, int r) {
    struct alignas(kPairs ? 2 * sizeof(T) : sizeof(T)) Pair {
      T first;
      T second;
    };
    T* start = reinterpret_cast<T*>(row) + fragment.first_column();
#pragma unroll
    for (int i = 0; i < Fragment::kPerRow; i += 2) {
      Pair pair;
      assign(pair.first, fragment.at(r, i));
      assign(pair.second, fragment.at(r, i + 1));
      if (Fragment::column_offset(i) < left)
        *reinterpret_cast<Pair*>(start + Fragment::column_offset(i)) = pair;
    }
  }

  // `row` is a row of `field`.
  GRPOJIT_INLINE static void store_row(const Field& field, char* row, const Extent& extent,
                                       Fragment& fragment, int r) {
    const int left = extent.n - fragment.first_column();
    const bool pairs = holds_aligned_pairs(field);
    if (field.element == Element::kF32) {
      if (pairs) return store_row_as<float, true>(row, left, fragment, r);
      return store_row_as<float, false>(row, left, fragment, r);
    }
    if (pairs) return store_row_as<BFloat16, true>(row, left, fragment, r);
    store_row_as<BFloat16, false>(row, left, fragment, r);
  }
};

// Scores times the weight, scaled by row and scattered to each row's token.
template <typename Fragment>
struct HiddenGradientEpilogue : GradientEpilogue<Fragment> {
  using Base = GradientEpilogue<Fragment>;
  static constexpr bool kTransposeA = false;
  // Its tiles are few and long.
  static constexpr bool kSplits = true;
  static_assert(spec::kTileRows == kSplitTileRows);

  static Extent extent(const ProductArgs& args) {
    return {Base::is_enabled(args) ? args.rows.count() : 0, args.hidden, args.columns};
  }

  GRPOJIT_INLINE HiddenGradientEpilogue(const ProductArgs& args, const Extent& extent,
                                        const Fragment& fragment) {
    Base::prefetch_partial(args, extent, fragment);
  }

  GRPOJIT_INLINE void finish(const ProductArgs& args, const Extent& extent, Fragment& fragment) {
    // The scales come before the partial sums, as each slab may have its own.
#pragma unroll
    for (int r = 0; r < Fragment::kRows; ++r) {
      const float scale = args.row_scales[smaller(fragment.row(r), extent.m - 1)];
#pragma unroll
      for (int i = 0; i < Fragment::kPerRow; ++i) fragment.at(r, i) *= scale;
    }
    const bool finished = args.finish == Finish::kAlways;
    // Adding in L2 spares the wait for a load. Each element has one writer, so the order is fixed.
    if (!finished && args.has_partial_out)
      return fragment.store_floats(args.partial_out, args.add_partial);
    Base::add_from_partial(args, extent, fragment);
    const Field& field = finished ? args.destination : args.partial;
#pragma unroll
    for (int r = 0; r < Fragment::kRows; ++r) {
      const int row = fragment.row(r);
      if (row >= extent.m) continue;
      char* address = field.row(row);
      if (finished) {
        const Token token = args.tokens[args.rows.token(row)];
        address = field.at(token.sequence, token.position);
      }
      Base::store_row(field, address, extent, fragment, r);
    }
  }
};

// Transposed scores times the scaled hidden states.
template <typename Fragment>
struct WeightGradientEpilogue : GradientEpilogue<Fragment> {
  using Base = GradientEpilogue<Fragment>;
  static constexpr bool kTransposeA = true;
  static constexpr bool kSplits = false;

  static bool finishes(const ProductArgs& args) {
    return args.finish == Finish::kAlways ||
           (args.finish == Finish::kOnLastChunk && args.chunk.reaches_end());
  }

  static bool only_sums(const ProductArgs& args) { return args.has_partial_out && !finishes(args); }

  // The host launches every chunk that could have rows. One that has none does nothing, unless it
  // is the first, and so must write zeros.
  static Extent extent(const ProductArgs& args) {
    const bool adds_nothing = args.rows.count() == 0 && args.add_partial && !finishes(args);
    const bool idle =
        (!args.first_chunk && args.chunk.count() == 0) || adds_nothing || !Base::is_enabled(args);
    return {idle ? 0 : args.columns, args.hidden, args.rows.count()};
  }

  bool finished;

  GRPOJIT_INLINE WeightGradientEpilogue(const ProductArgs& args, const Extent& extent,
                                        const Fragment& fragment)
      : finished(finishes(args)) {
    Base::prefetch_partial(args, extent, fragment);
  }

  GRPOJIT_INLINE void finish(const ProductArgs& args, const Extent& extent, Fragment& fragment) {
    Base::add_from_partial(args, extent, fragment);
    if (finished && args.store) {
#pragma unroll
      for (int box = 0; box < Fragment::kBoxes; ++box) fragment.store(args.out, box);
      return;
    }
    const Field& field = finished ? args.destination : args.partial;
#pragma unroll
    for (int r = 0; r < Fragment::kRows; ++r) {
      const int row = fragment.row(r);
      if (row < extent.m) Base::store_row(field, field.row(row), extent, fragment, r);
    }
  }
};

}  // namespace grpojit::kernel
