#include "lib/cuda/tensor_map.h"

#include <array>

#include "lib/base/errors.h"

namespace grpojit::cuda {
namespace {

absl::Status encode_once(const Driver& cu, const jit::Matrix& matrix, int box_rows,
                         abi::TensorMap& map) {
  // A training loop describes the same few matrices in every step.
  struct Encoded {
    abi::TensorMap map;
    jit::Matrix matrix;
    int box_rows;
  };
  thread_local struct {
    std::array<Encoded, 16> known{};
    size_t oldest = 0;
    size_t next = 0;  // They come in the same order, so a search starts after the last find.
  } recent;
  for (size_t i = 0; i < recent.known.size(); ++i) {
    const Encoded& known = recent.known[recent.next++ % recent.known.size()];
    if (known.matrix != matrix || known.box_rows != box_rows) continue;
    map = known.map;
    return absl::OkStatus();
  }
  static_assert(sizeof(map) == sizeof(CUtensorMap));
  const std::array<cuuint64_t, 3> sizes{static_cast<cuuint64_t>(matrix.columns),
                                        static_cast<cuuint64_t>(matrix.rows),
                                        static_cast<cuuint64_t>(matrix.layers)};
  const cuuint64_t bytes = abi::element_bytes(matrix.element);
  const std::array<cuuint64_t, 2> pitches{matrix.pitch * bytes, matrix.layer_pitch * bytes};
  const bool floats = matrix.element == abi::Element::kF32;
  const cuuint32_t box_columns = floats ? abi::kFloatBoxColumns : abi::kBoxSide;
  const std::array<cuuint32_t, 3> box{box_columns, static_cast<cuuint32_t>(box_rows), 1};
  const std::array<cuuint32_t, 3> steps{1, 1, 1};
  GRPOJIT_RETURN_IF_ERROR(
      cu.check(cu.cuTensorMapEncodeTiled(
                   reinterpret_cast<CUtensorMap*>(&map),
                   floats ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                   matrix.layers > 0 ? 3 : 2, matrix.data, sizes.data(), pitches.data(), box.data(),
                   steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
               "describing a matrix for TMA"));
  recent.known[recent.oldest++ % recent.known.size()] = {map, matrix, box_rows};
  return absl::OkStatus();
}

// Drivers up to CUDA 13.1 may set bit 85 for a matrix that spans less than 128 KiB, and Blackwell
// then faults on it. CUTLASS clears the bit under the same conditions.
void mend_small_map(const jit::Matrix& matrix, abi::TensorMap& map) {
  constexpr int kBit = 85;
  const int64_t elements = (matrix.rows - 1) * matrix.pitch + matrix.columns;
  if (elements * abi::element_bytes(matrix.element) < 128 << 10)
    map.opaque[kBit / 64] &= ~(abi::u64{1} << kBit % 64);
}

}  // namespace

absl::Status encode_tensor_map(const Driver& cu, const Target& target, const jit::Matrix& matrix,
                               int box_rows, abi::TensorMap& map) {
  GRPOJIT_RETURN_IF_ERROR(encode_once(cu, matrix, box_rows, map));
  if (target.has_tcgen05 && cu.version <= 13010) mend_small_map(matrix, map);
  return absl::OkStatus();
}

}  // namespace grpojit::cuda
