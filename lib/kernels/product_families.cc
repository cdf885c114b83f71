#include "lib/kernels/product_families.h"

#include "lib/kernels/source_builder.h"

namespace grpojit::kernels {

std::vector<Config> product_configs(Family family, const Problem& /*problem*/,
                                    const Target& /*target*/) {
  const auto tile = [](int rows, int columns, int stages, int cluster, int group) {
    return Config{.cluster = cluster,
                  .tile_rows = rows,
                  .tile_columns = columns,
                  .stages = stages,
                  .group = group};
  };
  // The cluster and the group are launch arguments, so those that differ only there share a cubin.
  std::vector<Config> configs;
  for (const int group : {8, 4, 16, 2}) configs.push_back(tile(128, 256, 4, 2, group));
  configs.push_back(tile(128, 256, 4, 1, 16));
  // Smaller tiles keep more multiprocessors busy on a small batch.
  const bool makes_logits = family == Family::kScores || family == Family::kSlabGradient;
  configs.push_back(makes_logits ? tile(64, 256, 5, 2, 16) : tile(128, 128, 6, 2, 8));
  return configs;
}

Specialisation specialise_product(Family family, const Problem& problem, const Target& /*target*/,
                                  const Config& config) {
  SourceBuilder source(family, abi::product_threads(config.tile_rows), 1);
  source.constant("kTileRows", config.tile_rows);
  source.constant("kTileColumns", config.tile_columns);
  source.constant("kStages", config.stages);
  if (family == Family::kScores || family == Family::kSlabGradient) {
    source.flag("kSoftcap", problem.softcap);
    source.flag("kBias", problem.bias);
  }
  source.include("cuda/sm90/fragment.h");
  const auto epilogue = [&](std::string_view header, std::string_view type) {
    source.include(concat("cuda/epilogue/", header, ".h"));
    source.alias("Epilogue", concat(type, "Epilogue<Fragment>"));
  };
  if (family == Family::kScores) epilogue("scores", "Scores");
  if (family == Family::kSlabGradient) epilogue("slab_gradient", "SlabGradient");
  if (family == Family::kHiddenGradient) epilogue("gradients", "HiddenGradient");
  if (family == Family::kWeightGradient) epilogue("gradients", "WeightGradient");
  source.include("cuda/sm90/product.h");
  source.kernels(kScores);
  return std::move(source).finish(
      abi::product_shared_bytes(config.tile_rows, config.tile_columns, config.stages));
}

}  // namespace grpojit::kernels
