// The host's side of the tensor-core main loops in templates/gemm: their configs, their source and
// their launch. An operation brings the epilogue.
#pragma once

#include "lib/op/queue.h"
#include "lib/op/source_builder.h"
#include "templates/gemm/args.h"

namespace grpojit::gemm {

// The group and the pace are launch arguments, so these all share a cubin.
op::Config large_tiles(int group, int pace);
// Those, and on Hopper `small` too, which keeps more multiprocessors busy on a small batch.
std::vector<op::Config> tile_configs(const Target& target, const op::Config& small);

// Defines the kernel `name`: the target's main loop around the template `epilogue` of `header`.
void define_gemm(op::SourceBuilder& source, std::string_view name, std::string_view header,
                 std::string_view epilogue);

inline jit::Matrix matrix_of(const abi::Field& field, int rows, int columns) {
  return {.data = field.data,
          .element = field.element,
          .rows = rows,
          .columns = columns,
          .pitch = field.position_stride / abi::element_bytes(field.element)};
}

// The grid of a GEMM whose result has at most `m` rows, and `n` columns. It also sets the order and
// the pace of the tiles in `args`.
jit::LaunchShape grid_of(const op::Config& config, const jit::DeviceInfo& device, int m, int n,
                         abi::GemmArgs& args);

}  // namespace grpojit::gemm
