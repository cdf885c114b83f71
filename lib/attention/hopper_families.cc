#include "lib/attention/hopper_families.h"

#include "lib/op/source_builder.h"
#include "lib/schema/names.h"

namespace grpojit::attention {
namespace {

void define_heads(op::SourceBuilder& source, bool with_scoring) {
  const auto& problem = source.problem<HopperProblem>();
  source.dtype("Input", problem.dtype);
  source.constant("kHeadSize", problem.head_size);
  source.constant("kValueSize", problem.value_size);
  source.flag("kWindowed", with_scoring && problem.windowed);
  source.flag("kCapped", with_scoring && problem.capped);
}

void define_attention_loop(op::SourceBuilder& source) {
  define_heads(source, /*with_scoring=*/true);
  source.shared_bytes(abi::kAttentionSharedBytes);
  source.mark_tensor_cores();
}

// `gradients` says whether it makes those of the keys, the values and the queries.
void define_key_side(op::SourceBuilder& source, const char* kernel, const char* gradients) {
  define_attention_loop(source);
  source.include("attention/sm90/backward_keys.h");
  source.append_outside_spec(concat("namespace grpojit::kernel {\nGRPOJIT_KERNEL(", kernel,
                                    ", HopperAttentionArgs) { KeySide<", gradients,
                                    ">::run(args); }\n}\n"));
}

constexpr const char* kAttendKernels[] = {"attend"};
constexpr const char* kEndKernels[] = {"prepare_backward", "finish_backward"};
constexpr const char* kOnePassKernels[] = {"differentiate_all"};
constexpr const char* kKeyKernels[] = {"differentiate_keys"};
constexpr const char* kValueKernels[] = {"differentiate_values"};
constexpr const char* kQuerySideKernels[] = {"differentiate_queries"};

}  // namespace

namespace hopper {

constexpr op::FamilyInfo kForward{.name = "attention_forward",
                                  .kernels = kAttendKernels,
                                  .configs = op::one_config<abi::kAttentionThreads>,
                                  .define = define_attention_loop,
                                  .headers = {"attention/sm90/forward.h"}};
constexpr op::FamilyInfo kEnds{
    .name = "attention_ends",
    .kernels = kEndKernels,
    .configs = op::one_config<abi::kAttentionWarps * 32, 2>,
    .define = [](op::SourceBuilder& source) { define_heads(source, /*with_scoring=*/false); },
    .headers = {"attention/sm90/backward_ends.h"}};
constexpr op::FamilyInfo kAll{.name = "attention_one_pass",
                              .kernels = kOnePassKernels,
                              .configs = op::one_config<abi::kAttentionThreads>,
                              .define = [](op::SourceBuilder& source) {
                                define_key_side(source, kOnePassKernels[0], "true, true, true");
                              }};
constexpr op::FamilyInfo kKeys{.name = "attention_keys",
                               .kernels = kKeyKernels,
                               .configs = op::one_config<abi::kAttentionThreads>,
                               .define = [](op::SourceBuilder& source) {
                                 define_key_side(source, kKeyKernels[0],
                                                 "true, kHeadSize <= 128, false");
                               }};
constexpr op::FamilyInfo kValues{.name = "attention_values",
                                 .kernels = kValueKernels,
                                 .configs = op::one_config<abi::kAttentionThreads>,
                                 .define = [](op::SourceBuilder& source) {
                                   define_key_side(source, kValueKernels[0], "false, true, false");
                                 }};
constexpr op::FamilyInfo kQueries{.name = "attention_queries",
                                  .kernels = kQuerySideKernels,
                                  .configs = op::one_config<abi::kAttentionThreads>,
                                  .define = define_attention_loop,
                                  .headers = {"attention/sm90/backward_queries.h"}};

}  // namespace hopper

bool HopperProblem::has_kernels() const {
  constexpr std::pair<int, int> kSizes[] = {{64, 64}, {128, 128}, {192, 128}, {256, 256}};
  return dtype != DType::kFloat32 &&
         std::ranges::count(kSizes, std::pair(head_size, value_size)) > 0;
}

std::vector<op::Family> HopperProblem::families(bool backward) const {
  if (!backward) return {hopper::kForward};
  std::vector<op::Family> list{hopper::kKeys, hopper::kQueries, hopper::kEnds};
  if (is_wide()) list.emplace_back(hopper::kValues);
  if (one_pass) list.emplace_back(hopper::kAll);
  return list;
}

op::Problem HopperProblem::erased(std::string_view call) const {
  return {.text = concat(call, " dtype=", name_of(dtype), " head_size=", head_size,
                         " value_size=", value_size, windowed ? " window" : "",
                         capped ? " softcap" : "", one_pass ? " one_pass" : ""),
          .constants = *this};
}

void prewarm_hopper(const PrewarmProblem& model, op::AddModule add) {
  HopperProblem problem{
      .dtype = model.dtype,
      .head_size = static_cast<int>(model.head_size),
      .value_size = static_cast<int>(model.value_size != 0 ? model.value_size : model.head_size),
      .capped = model.capped_attention};
  if (!problem.has_kernels()) return;
  problem.one_pass = !problem.is_wide();
  // A model with a window usually also has layers without.
  for (const bool windowed : {false, model.windowed}) {
    problem.windowed = windowed;
    for (const bool backward : {false, true}) {
      for (const op::Family family : problem.families(backward)) add(family, problem.erased(""));
    }
  }
}

}  // namespace grpojit::attention
