#include "lib/head/families.h"

#include "lib/gemm/tiles.h"
#include "lib/head/routes.h"
#include "lib/sampler/kernels.h"
#include "lib/sampler/steps.h"

namespace grpojit::sampler {

std::vector<op::Family> families(const head::Problem& problem, const Target& target, Route route) {
  std::vector<op::Family> all{family::kSampler, family::kSamplerMasses};
  if (abi::is_worth_sweeping(problem.vocab)) all.emplace_back(family::kSamplerSweeps);
  if (!problem.is_linear()) return all;
  all.emplace_back(family::kSampledSupports);
  if (head::may_multiply_by_limbs(problem, target)) {
    all.emplace_back(gemm::kLimbsFamily);
  } else if (head::uses_wgmma(route)) {
    all.insert(all.end(), {family::kSamplerLogits, family::kSamplerScores});
  }
  return all;
}

namespace family {
namespace {

void define_row(op::SourceBuilder& source) {
  const auto& problem = source.problem<head::Problem>();
  source.constant("kVocab", problem.vocab);
  source.dtype("Logit", problem.is_linear() ? DType::kFloat32 : problem.dtype);
  source.alias("Gradient", "Logit");
  source.flag("kSoftcap", problem.softcap);
  source.flag("kAligned", source.target.is_gpu && (problem.aligned || problem.is_linear()));
}

// With so few rows, the order of the tiles makes no difference.
std::vector<op::Config> gemm_configs(const op::Problem& /*problem*/, const Target& target) {
  return {gemm::tile_configs(target, {}).front()};
}

void define_logits(op::SourceBuilder& source) {
  head::define_logits(source);
  gemm::define_gemm(source, "sampler_logits_gemm", "sampler/epilogue.h", "SamplerEpilogue");
}

}  // namespace

constexpr op::FamilyInfo kSampler{.name = "sampler",
                                  .kernels = GRPOJIT_KERNELS_OF(kSampler),
                                  .configs = op::one_config<abi::kSamplerThreads, 2>,
                                  .define = define_row,
                                  .headers = {"sampler/draw.h"}};
constexpr op::FamilyInfo kSamplerMasses{.name = "sampler_masses",
                                        .kernels = GRPOJIT_KERNELS_OF(kSamplerMasses),
                                        .configs = op::one_config<abi::kSamplerThreads, 3>,
                                        .define = define_row,
                                        .headers = {"sampler/prepare.h"}};
constexpr op::FamilyInfo kSamplerSweeps{.name = "sampler_sweeps",
                                        .kernels = GRPOJIT_KERNELS_OF(kSamplerSweeps),
                                        .configs = op::one_config<abi::kSamplerThreads, 3>,
                                        .define = define_row,
                                        .headers = {"sampler/sweeps.h"}};
constexpr op::FamilyInfo kSampledSupports{.name = "sampled_supports",
                                          .kernels = GRPOJIT_KERNELS_OF(kSampledSupports),
                                          .configs = op::one_config<abi::kEntryThreads, 6>,
                                          .define = head::define_model,
                                          .headers = {"sampler/supports.h"}};
constexpr op::FamilyInfo kSamplerLogits{.name = "sampler_logits",
                                        .kernels = GRPOJIT_KERNELS_OF(kSamplerLogits),
                                        .configs = gemm_configs,
                                        .define = define_logits};
constexpr op::FamilyInfo kSamplerScores{.name = "sampler_scores",
                                        .kernels = GRPOJIT_KERNELS_OF(kSamplerScores),
                                        .configs = op::one_config<abi::kScoreBlockColumns, 2>,
                                        .define = head::define_softcap,
                                        .headers = {"sampler/scores.h"}};

}  // namespace family
}  // namespace grpojit::sampler
