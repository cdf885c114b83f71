#include "lib/kernels/product_families.h"

#include "lib/kernels/source_builder.h"

namespace grpojit::kernels {

std::vector<Config> product_configs(Family family, const Problem& /*problem*/,
                                    const Target& target) {
  // The group and the pace are launch arguments, so these all share a cubin.
  const auto large = [](int group, int pace) {
    return Config{.cluster = 2,
                  .tile_rows = 128,
                  .tile_columns = 256,
                  .stages = 4,
                  .group = group,
                  .pace = pace};
  };
  if (target.has_tcgen05) return {large(8, 0), large(4, 0), large(16, 0)};
  // Smaller tiles keep more multiprocessors busy on a small batch.
  const Config small =
      family == Family::kScores || family == Family::kSlabGradient
          ? Config{.cluster = 2, .tile_rows = 64, .tile_columns = 256, .stages = 5, .group = 16}
          : Config{.cluster = 2, .tile_rows = 128, .tile_columns = 128, .stages = 6, .group = 8};
  return {large(8, 8), large(8, 0), large(4, 8), large(16, 8), large(2, 8), small};
}

Specialisation specialise_product(Family family, const Problem& problem, const Target& target,
                                  const Config& config) {
  SourceBuilder source(family, abi::product_threads(config.tile_rows), 1);
  source.constant("kTileRows", config.tile_rows);
  source.constant("kTileColumns", config.tile_columns);
  source.constant("kStages", config.stages);
  if (family == Family::kScores || family == Family::kSamplerLogits ||
      family == Family::kSlabGradient) {
    source.flag("kSoftcap", problem.softcap);
    source.flag("kBias", problem.bias);
  }
  if (family == Family::kScores) {
    source.flag("kSquares", problem.extras.log_sum_sq_probs);
    source.flag("kMeanLogits", problem.extras.mean_logits);
    source.flag("kTop1", problem.extras.is_top1);
  }
  source.include("cuda/fragment.h");
  const auto epilogue = [&](std::string_view header, std::string_view type) {
    source.include(concat("cuda/epilogue/", header, ".h"));
    source.alias("Epilogue", concat(type, "Epilogue<Fragment>"));
  };
  if (family == Family::kScores) epilogue("scores", "Scores");
  if (family == Family::kSamplerLogits) epilogue("sampler", "Sampler");
  if (family == Family::kSlabGradient) epilogue("slab_gradient", "SlabGradient");
  if (family == Family::kHiddenGradient) epilogue("gradients", "HiddenGradient");
  if (family == Family::kWeightGradient) epilogue("gradients", "WeightGradient");
  if (family == Family::kHiddenStairs) epilogue("stairs", "HiddenStairs");
  if (family == Family::kWeightStairs) epilogue("stairs", "WeightStairs");
  source.include(target.has_tcgen05 ? "cuda/sm100/product.h" : "cuda/sm90/product.h");
  Specialisation built = std::move(source).finish(
      abi::product_shared_bytes(config.tile_rows, config.tile_columns, config.stages));
  built.source.uses_tensor_cores = true;
  return built;
}

}  // namespace grpojit::kernels
