#include "lib/gemm/tiles.h"

namespace grpojit::gemm {

op::Config large_tiles(int group, int pace) {
  return {.cluster = 2,
          .tile_rows = 128,
          .tile_columns = 256,
          .stages = 4,
          .group = group,
          .pace = pace};
}

std::vector<op::Config> tile_configs(const Target& target, const op::Config& small) {
  if (target.has_tcgen05) return {large_tiles(8, 0), large_tiles(4, 0), large_tiles(16, 0)};
  return {large_tiles(8, 8),  large_tiles(8, 0), large_tiles(4, 8),
          large_tiles(16, 8), large_tiles(2, 8), small};
}

void define_gemm(op::SourceBuilder& source, std::string_view name, std::string_view header,
                 std::string_view epilogue) {
  const op::Config& config = source.config;
  source.launch_bounds(abi::product_threads(config.tile_rows), 1);
  source.constant("kTileRows", config.tile_rows);
  source.constant("kTileColumns", config.tile_columns);
  source.constant("kStages", config.stages);
  source.include("gemm/fragment.h");
  source.include(header);
  source.alias("Epilogue", concat(epilogue, "<Fragment>"));
  source.include(source.target.has_tcgen05 ? "gemm/sm100/main_loop.h" : "gemm/sm90/main_loop.h");
  source.append_outside_spec(concat("namespace grpojit::kernel {\nGRPOJIT_KERNEL(", name,
                                    ", EpilogueArgs) { run_gemm(args, team); }\n}\n"));
  source.shared_bytes(
      abi::product_shared_bytes(config.tile_rows, config.tile_columns, config.stages));
  source.mark_tensor_cores();
}

jit::LaunchShape grid_of(const op::Config& config, const jit::DeviceInfo& device, int m, int n,
                         abi::GemmArgs& args) {
  // With one row of tiles, the second block of each pair would be idle.
  const int cluster = m > config.tile_rows ? config.cluster : 1;
  const int64_t stacks =
      int64_t{abi::ceil_div(m, config.tile_rows * cluster)} * abi::ceil_div(n, config.tile_columns);
  args.group = config.group;
  // One stack of tiles shares nothing large.
  args.pace = m > config.tile_rows * cluster ? config.pace : 0;
  const int most = device.multiprocessors / cluster;
  // Only the device knows how many rows there are, and so how the tiles will be split.
  const bool may_split = args.split.tiles > 0 && stacks > 0;
  return {.blocks = (may_split ? most : std::min<int64_t>(stacks, most)) * cluster,
          .cluster = cluster};
}

}  // namespace grpojit::gemm
