// Every family compiles to a real cubin for every architecture. This needs no GPU.

#include <set>

#include "lib/jit/parallel.h"
#include "lib/kernels/resources.h"
#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

using kernels::Family;

std::vector<Problem> problems() {
  const ObjectiveForm clip = must(form_of({.beta = 0.04}, true));
  const ObjectiveForm gspo =
      must(form_of({.importance_sampling_level = ImportanceSamplingLevel::kSequence}, false));
  const auto head = [&](DType dtype, bool extras) {
    return Problem{.op = &ops::kLinearGrpoLoss.kind,
                   .vocab = 128256,
                   .hidden = 4096,
                   .dtype = dtype,
                   .softcap = extras,
                   .bias = extras,
                   .grad_input = true,
                   .grad_weight = true,
                   .objective = clip,
                   .has_tolerance = true};
  };
  return {
      {.op = &ops::kGroupAdvantages.kind},
      {.op = &ops::kLogprobs.kind,
       .vocab = 50257,
       .dtype = DType::kBFloat16,
       .aligned = false,
       .sharded = true},
      {.op = &ops::kGrpoLoss.kind,
       .vocab = 151936,
       .dtype = DType::kBFloat16,
       .grad_input = true,
       .objective = clip},
      {.op = &ops::kGrpoLoss.kind,
       .vocab = 50257,
       .dtype = DType::kBFloat16,
       .aligned = false,
       .grad_input = true,
       .objective = clip},
      {.op = &ops::kLogprobsBackward.kind,
       .vocab = 50257,
       .dtype = DType::kFloat16,
       .aligned = false,
       .grad_input = true},
      {.op = &ops::kGrpoLoss.kind,
       .vocab = 50257,
       .dtype = DType::kFloat32,
       .aligned = false,
       .grad_input = true,
       .objective = gspo},
      {.op = &ops::kLinearLogprobs.kind,
       .vocab = 128256,
       .hidden = 4096,
       .dtype = DType::kBFloat16,
       .extras = {true, true, true},
       .support = true},
      {.op = &ops::kLinearSample.kind, .vocab = 128256, .hidden = 4096, .dtype = DType::kBFloat16},
      head(DType::kBFloat16, false),
      head(DType::kBFloat16, true)};
}

class Compile : public ::testing::TestWithParam<std::string> {};

TEST_P(Compile, EveryFamilyBuildsWithoutSpills) {
  const Target target = must(parse_target(GetParam()));
  std::map<std::string, kernels::Specialisation> modules;
  std::set<Family> families;
  for (const Problem& problem : problems()) {
    for (const Route route : head::possible_routes(problem, target)) {
      for (const Family family : ops::families_for(problem, target, route)) {
        const kernels::Specialisation built =
            specialise(family, problem, target, configs_of(family, problem, target).front());
        modules[built.source.text] = built;
        families.insert(family);
      }
    }
  }
  for (const Family family : {Family::kScratch, Family::kTerms}) {
    const kernels::Specialisation built =
        specialise(family, {}, target, configs_of(family, {}, target).front());
    modules[built.source.text] = built;
    families.insert(family);
  }
  EXPECT_EQ(families.size(), target.has_wgmma
                                 ? kernels::kFamilyCount
                                 : static_cast<size_t>(target.has_tcgen05 ? Family::kSlabGradient
                                                                          : Family::kScoreRows));

  jit::run_jobs(modules.size(), jit::available_processors(), [&](size_t index) {
    const jit::ModuleSource& source =
        std::next(modules.begin(), static_cast<ptrdiff_t>(index))->second.source;
    SCOPED_TRACE(source.label);
    const jit::Compiled compiled = must(
        compiler_for(target).compile(source.text, source.compiled_for(target), /*listing=*/true));
    EXPECT_TRUE(compiler_for(target).is_loadable(compiled.binary));
    EXPECT_FALSE(
        compiler_for(target).is_loadable(compiled.binary.substr(0, compiled.binary.size() / 2)));
    // A kernel that imports one makes the driver set gigabytes aside for stacks.
    EXPECT_EQ(compiled.binary.find("__cuda_syscall"), std::string::npos);
    EXPECT_THAT(compiled.log, ::testing::Not(::testing::ContainsRegex("warning|Performance Loss")));
    const std::vector<kernels::KernelResources> resources = kernels::parse_resources(compiled.log);
    EXPECT_EQ(resources.size(), source.kernels.size());
    for (const kernels::KernelResources& kernel : resources) {
      EXPECT_GT(kernel.registers, 0) << kernel.name;
      EXPECT_EQ(kernel.spill_bytes, 0) << kernel.name;
      EXPECT_LE(kernel.static_shared_bytes + source.shared_bytes, target.shared_bytes_per_block)
          << kernel.name;
    }
  });
}

INSTANTIATE_TEST_SUITE_P(, Compile,
                         ::testing::Values("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_103",
                                           "sm_120"),
                         [](const auto& info) { return info.param; });

TEST(Specialise, TheProductsDoNotDependOnTheLoss) {
  const Target target = must(parse_target("sm_90"));
  const Problem first = problems().back();
  Problem second = first;
  second.objective = must(form_of({.loss_type = LossType::kSapo}, false));
  for (const Family family : ops::families_for(first, target, Route::kLean)) {
    const kernels::Config config = configs_of(family, first, target).front();
    const bool same = specialise(family, first, target, config).source.text ==
                      specialise(family, second, target, config).source.text;
    EXPECT_EQ(same, family != Family::kObjective) << name_of(family);
  }
}

}  // namespace
}  // namespace grpojit::test
