// Every family compiles to a real cubin for every architecture. This needs no GPU.

#include <set>

#include "lib/attention/hopper_families.h"
#include "lib/head/kernels.h"
#include "lib/head/plan/schedule.h"
#include "lib/jit/parallel.h"
#include "lib/op/resources.h"
#include "lib/op/scratch.h"
#include "lib/sampler/steps.h"
#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

using head::Problem;
using op::Family;

std::vector<Problem> problems() {
  const ObjectiveForm clip = must(form_of({.beta = 0.04}, true));
  const ObjectiveForm gspo =
      must(form_of({.importance_sampling_level = ImportanceSamplingLevel::kSequence}, false));
  const auto head = [&](DType dtype, bool extras) {
    return Problem{.kind = &head::kLinearGrpoLossKind,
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
  return {{.kind = &head::kLogprobsKind,
           .vocab = 50257,
           .dtype = DType::kBFloat16,
           .aligned = false,
           .sharded = true},
          {.kind = &head::kGrpoLossKind,
           .vocab = 151936,
           .dtype = DType::kBFloat16,
           .grad_input = true,
           .objective = clip},
          {.kind = &head::kGrpoLossKind,
           .vocab = 50257,
           .dtype = DType::kBFloat16,
           .aligned = false,
           .grad_input = true,
           .objective = clip},
          {.kind = &head::kLogprobsBackwardKind,
           .vocab = 50257,
           .dtype = DType::kFloat16,
           .aligned = false,
           .grad_input = true},
          {.kind = &head::kGrpoLossKind,
           .vocab = 50257,
           .dtype = DType::kFloat32,
           .aligned = false,
           .grad_input = true,
           .objective = gspo},
          {.kind = &head::kLinearLogprobsKind,
           .vocab = 128256,
           .hidden = 4096,
           .dtype = DType::kBFloat16,
           .extras = {true, true, true},
           .support = true},
          {.kind = &sampler::kLinearSampleKind,
           .vocab = 128256,
           .hidden = 4096,
           .dtype = DType::kBFloat16},
          head(DType::kBFloat16, false),
          head(DType::kBFloat16, true)};
}

class Compile : public ::testing::TestWithParam<std::string> {};

TEST_P(Compile, EveryFamilyBuildsWithoutSpills) {
  const Target target = must(parse_target(GetParam()));
  std::map<std::string, op::Specialisation> modules;
  std::set<Family> families;
  for (const Problem& problem : problems()) {
    for (const Route route : head::possible_routes(problem, target)) {
      for (const Family family : problem.kind->families(problem, target, route)) {
        const op::Specialisation built =
            specialise(family, problem, target, family->configs(problem, target).front());
        modules[built.source.text] = built;
        families.insert(family);
      }
    }
  }
  const auto add_attention = [&](const attention::HopperProblem& problem, bool backward) {
    for (const Family family : problem.families(backward)) {
      const op::Specialisation built =
          specialise(family, problem.erased(""), target, family->configs({}, target).front());
      modules[built.source.text] = built;
      families.insert(family);
    }
  };
  if (target.has_wgmma) {
    add_attention({.head_size = 128, .value_size = 128}, false);
    add_attention({.head_size = 128, .value_size = 128, .one_pass = true}, true);
    add_attention({DType::kFloat16, 256, 256, true, true}, true);
  }
  // What is left must not depend on a problem.
  std::vector<Family> all = registry::families_on(target);
  all.emplace_back(op::kScratchFamily);
  for (const Family family : all) {
    if (families.contains(family)) continue;
    ASSERT_THAT(family->name, ::testing::AnyOf("advantages", "scale", "limbs", "scratch",
                                               "tree_index", "attention", "divergence"));
    const op::Specialisation built =
        specialise(family, {}, target, family->configs({}, target).front());
    modules[built.source.text] = built;
    families.insert(family);
  }
  for (const Family family : families)
    ASSERT_EQ(std::ranges::count(all, family), 1) << family->name;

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
    const std::vector<op::KernelResources> resources = op::parse_resources(compiled.log);
    EXPECT_EQ(resources.size(), source.kernels.size());
    for (const op::KernelResources& kernel : resources) {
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
  for (const Family family : first.kind->families(first, target, Route::kLean)) {
    const op::Config config = family->configs(first, target).front();
    const bool same = specialise(family, first, target, config).source.text ==
                      specialise(family, second, target, config).source.text;
    EXPECT_EQ(same, family != head::family::kObjective) << family->name;
  }
}

}  // namespace
}  // namespace grpojit::test
