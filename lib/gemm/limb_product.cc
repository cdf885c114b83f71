#include "lib/gemm/limb_product.h"

#include <algorithm>
#include <cmath>

#include "lib/base/errors.h"
#include "templates/gemm/limb_args.h"

namespace grpojit::gemm {
namespace {

constexpr const char* kLimbKernels[] = {"split_limbs"};
// Tensor cores truncate each time that they add to a sum, so its error grows with its depth. Deeper
// sums are cut up, and the pieces are added with rounding.
constexpr int64_t kMostDepth = 4096;
// A product with a transposed weight is a forward's, whose last bits matter most.
constexpr int64_t kMostForwardDepth = 2048;
constexpr int64_t kMostTileSide = 8192;
constexpr int64_t kSideStep = 256;
constexpr int64_t kDepthStep = 64;
constexpr int64_t kLimbBytes = 2;
constexpr int64_t kMostLimbs = 3;

struct Stretch {
  int64_t first = 0;
  int64_t count = 0;

  bool operator==(const Stretch&) const = default;
};

int64_t depth_of(const jit::Product& product) {
  return product.transpose_a ? product.a.rows : product.a.columns;
}

// The size of the fewest even pieces of `total` that are multiples of `step`, and at most `most`.
int64_t piece_of(int64_t total, int64_t most, int64_t step) {
  const int64_t pieces = abi::ceil_div(total, std::max(most / step, int64_t{1}) * step);
  return abi::round_up(abi::ceil_div(total, pieces), step);
}

jit::Matrix block_of(jit::Matrix matrix, Stretch rows, Stretch columns) {
  matrix.data = static_cast<char*>(matrix.data) +
                (rows.first * matrix.pitch + columns.first) * abi::element_bytes(matrix.element);
  matrix.rows = rows.count;
  matrix.columns = columns.count;
  return matrix;
}

// Where each limb of an operand stands along the depth, or -1. The small products come first, while
// the sum is small and truncating it loses little.
struct LimbOrder {
  int low;
  int finite_high;
  int high;
};

// One operand's limbs, for one tile at a time.
class OperandLimbs {
 public:
  OperandLimbs(const jit::Matrix& source, bool depth_is_rows, LimbOrder order, char* memory)
      : source_(source), depth_is_rows_(depth_is_rows), order_(order), memory_(memory) {}

  const jit::Matrix& matrix() const { return limbs_; }

  // Does nothing if it already holds that tile.
  absl::Status split(Stretch side, Stretch depth, const op::LoadedFamily& splitter,
                     jit::Device& device, jit::Stream stream) {
    if (side == side_ && depth == depth_) return absl::OkStatus();
    side_ = side;
    depth_ = depth;
    const int64_t padded = abi::round_up<int64_t>(depth.count, abi::kLimbRun);
    const int64_t whole_depth = padded * (order_.high + 1);
    const jit::Matrix tile =
        depth_is_rows_ ? block_of(source_, depth, side) : block_of(source_, side, depth);
    limbs_ = {.data = memory_,
              .element = abi::Element::kBF16,
              .rows = depth_is_rows_ ? whole_depth : side.count,
              .columns = depth_is_rows_ ? side.count : whole_depth};
    limbs_.pitch = abi::round_up(limbs_.columns, kDepthStep);
    const auto place = [&](int index) {
      const int64_t step = depth_is_rows_ ? limbs_.pitch : 1;
      return index < 0 ? nullptr : memory_ + index * padded * step * kLimbBytes;
    };
    const abi::LimbArgs args{.source = {.data = static_cast<char*>(tile.data),
                                        .position_stride = tile.pitch * abi::i64{sizeof(float)}},
                             .rows = static_cast<int>(tile.rows),
                             .columns = static_cast<int>(tile.columns),
                             .high = place(order_.high),
                             .finite_high = place(order_.finite_high),
                             .low = place(order_.low),
                             .row_bytes = limbs_.pitch * kLimbBytes};
    return device.launch(
        splitter.kernels.front(),
        {.blocks = depth_is_rows_ ? padded : side.count, .threads = splitter.threads}, &args,
        stream);
  }

 private:
  const jit::Matrix& source_;
  bool depth_is_rows_;
  LimbOrder order_;
  char* memory_;
  Stretch side_;
  Stretch depth_;
  jit::Matrix limbs_;
};

struct LimbTile {
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

// `room` counts the numbers of both operands. A shallow tile adds to the result more often, and a
// narrow one splits an operand more often; the two cost about the same.
LimbTile tile_for(const jit::Product& product, int64_t room) {
  const int64_t rows = abi::round_up(product.out.rows, kSideStep);
  const int64_t columns = abi::round_up(product.out.columns, kSideStep);
  const int64_t deepest = product.transpose_b ? kMostForwardDepth : kMostDepth;
  const auto cube_side = static_cast<int64_t>(std::sqrt(room / 2));
  const int64_t depth =
      piece_of(depth_of(product), std::min(std::max(cube_side, room / (rows + columns)), deepest),
               kDepthStep);
  const int64_t sides = room / depth;
  // If one tile spans the shorter side, nothing is split twice.
  const int64_t shorter = std::min(rows, columns);
  const int64_t first = shorter <= sides * 3 / 4 && shorter + kSideStep <= sides
                            ? shorter
                            : piece_of(shorter, sides / 2, kSideStep);
  const int64_t second = piece_of(std::max(rows, columns), sides - first, kSideStep);
  return rows <= columns ? LimbTile{first, second, depth} : LimbTile{second, first, depth};
}

Stretch stretch_at(int64_t first, int64_t most, int64_t total) {
  return {first, std::min(most, total - first)};
}

}  // namespace

constexpr op::FamilyInfo kLimbsFamily{.name = "limbs",
                                      .kernels = kLimbKernels,
                                      .configs = op::one_config<256, 5>,
                                      .headers = {"gemm/limbs.h"}};

bool repays_splitting(const jit::Product& product) {
  return std::min({product.out.rows, product.out.columns, depth_of(product)}) >= kThinnestSide;
}

size_t useful_limb_bytes(int64_t x, int64_t y, int64_t z) {
  if (std::min({x, y, z}) < kThinnestSide) return 0;
  const auto side = [](int64_t size) {
    return std::min(abi::round_up(size, kSideStep), kMostTileSide);
  };
  const auto tile = [&](int64_t m, int64_t n, int64_t k) {
    // Where one side is short, the other makes up for it, so that the tile still fills the card.
    const int64_t sides = std::min(abi::round_up(m, kSideStep) + abi::round_up(n, kSideStep),
                                   side(std::min(m, n)) + 2 * kMostTileSide);
    return sides * std::min(abi::round_up(k, kDepthStep), kMostDepth);
  };
  const int64_t numbers = std::max({tile(x, y, z), tile(x, z, y), tile(y, z, x)});
  return std::max<size_t>(numbers * kMostLimbs * kLimbBytes, kLeastLimbBytes);
}

absl::Status multiply_by_limbs(const jit::Product& product, ExactOperand exact, Buffer room,
                               const op::LoadedFamily& splitter, jit::Device& device,
                               jit::Stream stream) {
  LimbOrder order_a{.low = 0, .finite_high = 1, .high = 2};
  LimbOrder order_b{.low = 1, .finite_high = 0, .high = 2};
  if (exact != ExactOperand::kNeither) {
    order_a = {.low = -1, .finite_high = 0, .high = 1};
    order_b = {.low = 0, .finite_high = -1, .high = 1};
    if (exact == ExactOperand::kB) std::swap(order_a, order_b);
  }
  const int64_t number_bytes = (order_a.high + 1) * kLimbBytes;
  const LimbTile tile = tile_for(product, static_cast<int64_t>(room.bytes) / number_bytes);
  char* memory = static_cast<char*>(room.data);
  OperandLimbs a(product.a, product.transpose_a, order_a, memory);
  OperandLimbs b(product.b, !product.transpose_b, order_b,
                 memory + tile.rows * tile.depth * number_bytes);

  const jit::Matrix& out = product.out;
  const int64_t depth = depth_of(product);
  for (int64_t k = 0; k < depth; k += tile.depth) {
    for (int64_t m = 0; m < out.rows; m += tile.rows) {
      for (int64_t n = 0; n < out.columns; n += tile.columns) {
        const Stretch deep = stretch_at(k, tile.depth, depth);
        const Stretch rows = stretch_at(m, tile.rows, out.rows);
        const Stretch columns = stretch_at(n, tile.columns, out.columns);
        GRPOJIT_RETURN_IF_ERROR(a.split(rows, deep, splitter, device, stream));
        GRPOJIT_RETURN_IF_ERROR(b.split(columns, deep, splitter, device, stream));
        jit::Product piece = product;
        piece.a = a.matrix();
        piece.b = b.matrix();
        piece.out = block_of(out, rows, columns);
        piece.add = product.add || k > 0;
        piece.bias = product.bias != nullptr && k == 0 ? product.bias + n : nullptr;
        GRPOJIT_RETURN_IF_ERROR(device.multiply(piece, stream));
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace grpojit::gemm
