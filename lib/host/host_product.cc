#include "lib/host/host_product.h"

#include <algorithm>
#include <limits>

#include "lib/base/elements.h"
#include "lib/jit/parallel.h"

namespace grpojit::host {
namespace {

constexpr int64_t kTileSide = 512;
constexpr int64_t kTileElements = kTileSide * kTileSide;
static_assert(3 * kTileElements * sizeof(float) <= jit::kProductScratchBytes);

struct Span {
  int64_t begin;
  int64_t count;
};

bool blas_takes(const jit::Matrix& matrix) {
  return matrix.element == abi::Element::kF32 && matrix.pitch <= std::numeric_limits<int>::max();
}

// Part of a matrix as the BLAS will see it: in place, or in `scratch`.
class Tile {
 public:
  Tile(const jit::Matrix& matrix, bool transposed, Span down, Span across, float* scratch)
      : matrix_(matrix),
        rows_(transposed ? across : down),
        columns_(transposed ? down : across),
        in_place_(blas_takes(matrix)),
        data_(in_place_ ? static_cast<float*>(source_row(0)) : scratch),
        pitch_(static_cast<int>(in_place_ ? matrix.pitch : columns_.count)) {}

  float* data() const { return data_; }
  float* row(int64_t index) const { return data_ + index * pitch_; }
  int pitch() const { return pitch_; }

  void load() const {
    if (in_place_) return;
    jit::run_loop(rows_.count, [&](int64_t i) {
      widen(source_row(i), matrix_.element, columns_.count, row(i));
    });
  }
  void store() const {
    if (in_place_) return;
    jit::run_loop(rows_.count, [&](int64_t i) {
      narrow(row(i), columns_.count, matrix_.element, source_row(i));
    });
  }

 private:
  void* source_row(int64_t index) const {
    return static_cast<char*>(matrix_.data) +
           ((rows_.begin + index) * matrix_.pitch + columns_.begin) *
               abi::element_bytes(matrix_.element);
  }

  const jit::Matrix& matrix_;
  Span rows_;
  Span columns_;
  bool in_place_;
  float* data_;
  int pitch_;
};

// An axis is cut up only if a matrix that has it needs the scratch.
int64_t step_along(int64_t size, const jit::Matrix& one, const jit::Matrix& other) {
  return blas_takes(one) && blas_takes(other) ? size : kTileSide;
}

template <typename Visit>
void for_each_span(int64_t size, int64_t step, Visit visit) {
  for (int64_t begin = 0; begin < size; begin += step)
    visit(Span{begin, std::min(step, size - begin)});
}

}  // namespace

absl::Status multiply_on_host(const Plugin& plugin, const jit::Product& product) {
  const int64_t depth = product.transpose_a ? product.a.rows : product.a.columns;
  if (product.a.element == abi::Element::kF64) {
    const auto data = [](const jit::Matrix& matrix) { return static_cast<double*>(matrix.data); };
    const auto to_int = [](int64_t size) { return static_cast<int>(size); };
    plugin.multiply_wide({product.transpose_a, product.transpose_b, to_int(product.out.rows),
                          to_int(product.out.columns), to_int(depth), data(product.a),
                          to_int(product.a.pitch), data(product.b), to_int(product.b.pitch),
                          product.add, data(product.out), to_int(product.out.pitch)});
    return absl::OkStatus();
  }
  if (product.scalars != nullptr || product.scratch_bytes < jit::kProductScratchBytes) {
    return absl::InternalError("the CPU cannot do this product");
  }
  auto* scratch = static_cast<float*>(product.scratch);
  const int64_t rows = product.out.rows;
  const int64_t columns = product.out.columns;
  const int64_t row_step =
      product.transpose_b ? jit::kHostLogitRows : step_along(rows, product.a, product.out);
  for_each_span(rows, row_step, [&](Span m) {
    for_each_span(columns, step_along(columns, product.b, product.out), [&](Span n) {
      const Tile out(product.out, false, m, n, scratch);
      if (product.add) out.load();
      if (product.bias != nullptr) {
        for (int64_t i = 0; i < m.count; ++i)
          std::copy_n(product.bias + n.begin, n.count, out.row(i));
      }
      for_each_span(depth, step_along(depth, product.a, product.b), [&](Span k) {
        const Tile a(product.a, product.transpose_a, m, k, scratch + kTileElements);
        const Tile b(product.b, product.transpose_b, k, n, scratch + 2 * kTileElements);
        a.load();
        b.load();
        plugin.multiply({product.transpose_a, product.transpose_b, static_cast<int>(m.count),
                         static_cast<int>(n.count), static_cast<int>(k.count), a.data(), a.pitch(),
                         b.data(), b.pitch(), product.add || product.bias != nullptr || k.begin > 0,
                         out.data(), out.pitch()});
      });
      out.store();
    });
  });
  return absl::OkStatus();
}

}  // namespace grpojit::host
