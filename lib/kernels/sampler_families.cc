#include "lib/kernels/sampler_families.h"

#include "lib/kernels/product_families.h"
#include "lib/kernels/source_builder.h"

namespace grpojit::kernels {

// With so few rows, the order of the tiles makes no difference.
std::vector<Config> sampler_product_configs(Family /*family*/, const Problem& problem,
                                            const Target& target) {
  return {product_configs(Family::kScores, problem, target).front()};
}

Specialisation specialise_sampler(Family family, const Problem& problem, const Target& target,
                                  const Config& config) {
  SourceBuilder source(family, config.threads, config.blocks);
  source.constant("kVocab", problem.vocab);
  source.dtype("Logit", problem.is_linear() ? DType::kFloat32 : problem.dtype);
  source.alias("Gradient", "Logit");
  source.flag("kSoftcap", problem.softcap);
  source.flag("kAligned", target.is_gpu && (problem.aligned || problem.is_linear()));
  if (family == Family::kSamplerMasses) source.include("common/sampler/prepare.h");
  if (family == Family::kSamplerSweeps) source.include("common/sampler/sweeps.h");
  if (family == Family::kSampler) source.include("common/sampler/draw.h");
  return std::move(source).finish();
}

}  // namespace grpojit::kernels
