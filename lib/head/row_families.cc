// The families of the kernels that work on rows of logits.

#include <algorithm>

#include "lib/base/elements.h"
#include "lib/head/kernels.h"
#include "lib/head/objective_source.h"
#include "lib/head/routes.h"

namespace grpojit::head::family {
namespace {

using op::Config;

constexpr int kMaxPortableCluster = 8;
constexpr int kDriverBytesPerBlock = 1024;

// The linear operations keep their logits in fp32, in aligned rows of the workspace.
DType logit_dtype(const Problem& problem) {
  return problem.is_linear() ? DType::kFloat32 : problem.dtype;
}

int64_t row_bytes(const Problem& problem) { return problem.vocab * size_of(logit_dtype(problem)); }

// How many blocks fit on a multiprocessor if `cluster` of them share a row; 0 if that cannot be.
int resident_blocks(const Problem& problem, const Target& target, int cluster) {
  const int spans = abi::span_count(row_bytes(problem));
  if ((cluster - 1) * abi::ceil_div(spans, cluster) >= spans) return 0;
  const int64_t bytes = abi::slice_shared_bytes(row_bytes(problem), cluster) +
                        abi::row_static_shared_bytes(row_bytes(problem));
  return static_cast<int>(target.shared_bytes_per_multiprocessor / (bytes + kDriverBytesPerBlock));
}

// Takes the smallest cluster that leaves room for `config.blocks` blocks, so that some load while
// others store.
void add_cluster_config(const Problem& problem, const Target& target, Config config,
                        std::vector<Config>& configs) {
  for (config.cluster = 1; config.cluster <= kMaxPortableCluster; ++config.cluster) {
    if (resident_blocks(problem, target, config.cluster) >= config.blocks)
      return configs.push_back(config);
  }
}

std::vector<Config> one_pass_configs(const op::Problem& compiled_in, const Target& target) {
  if (!target.is_gpu) return {Config{}};
  const auto& problem = std::any_cast<const Problem&>(compiled_in.constants);
  constexpr int kAhead = 8;
  std::vector<Config> configs;
  if (target.has_clusters) {
    add_cluster_config(problem, target, {.threads = 256, .blocks = 3, .prefetch_mib = kAhead},
                       configs);
    add_cluster_config(problem, target, {.threads = 256, .blocks = 4, .prefetch_mib = kAhead},
                       configs);
    add_cluster_config(problem, target, {.threads = 512, .blocks = 2, .prefetch_mib = kAhead},
                       configs);
    if (configs.empty())
      add_cluster_config(problem, target, {.threads = 512, .blocks = 1, .prefetch_mib = kAhead},
                         configs);
  }
  // Few large blocks keep few rows in flight, so that the second read finds them in L2.
  configs.push_back({.threads = 512, .blocks = 1});
  return configs;
}

// Many small blocks hide each other's waits for a row's first loads.
std::vector<Config> statistics_configs(const op::Problem& compiled_in, const Target& target) {
  if (!target.is_gpu) return {Config{}};
  const auto& problem = std::any_cast<const Problem&>(compiled_in.constants);
  // Shifted loads and the softcap need more registers, and most in fp32.
  const bool plain = (problem.aligned || problem.is_linear()) && !problem.softcap;
  const int for_16_bits = target.has_wgmma ? 25 : 20;  // The others spill at 25.
  const int resident_warps =
      plain ? 32 : (logit_dtype(problem) == DType::kFloat32 ? 16 : for_16_bits);
  const auto of_warps = [&](int warps) {
    return Config{.threads = warps * 32, .blocks = resident_warps / warps};
  };
  // A warp takes whole spans, and a short row may divide more evenly among five than among four.
  const int spans = abi::span_count(row_bytes(problem));
  const bool five = !plain && abi::round_up(spans, 5) * 20 < abi::round_up(spans, 4) * 19;
  return {of_warps(five ? 5 : 4), of_warps(five ? 4 : 5), of_warps(8)};
}

std::vector<Config> backward_configs(const op::Problem& compiled_in, const Target& target) {
  if (!target.is_gpu) return {Config{}};
  const auto& problem = std::any_cast<const Problem&>(compiled_in.constants);
  // A narrower gradient overwrites logits to its left, so one block must take the whole row.
  if (problem.is_linear() && problem.dtype != DType::kFloat32)
    return {{.threads = 256, .blocks = 3}, {.threads = 1024, .blocks = 1}};
  return {{.threads = 128, .blocks = 8, .segment_kib = 16},
          {.threads = 128, .blocks = 8, .segment_kib = 32},
          {.threads = 256, .blocks = 4, .segment_kib = 32}};
}

template <bool kWritesGradient>
void define_rows(op::SourceBuilder& source) {
  const auto& problem = source.problem<Problem>();
  source.constant("kVocab", problem.vocab);
  source.dtype("Logit", logit_dtype(problem));
  if (kWritesGradient) {
    source.dtype("Gradient",
                 problem.is_linear() ? operand_dtype(problem, source.target) : problem.dtype);
  } else {
    source.alias("Gradient", "Logit");
  }
  source.flag("kSoftcap", problem.softcap);
  if (source.target.is_gpu) source.flag("kAligned", problem.aligned || problem.is_linear());
}

void define_one_pass(op::SourceBuilder& source) {
  const auto& problem = source.problem<Problem>();
  define_rows<true>(source);
  if (problem.is_loss()) {
    add_objective(source, "CoefficientSource", problem.objective);
  } else {
    source.include("head/rows/stored_coefficients.h");
    source.alias("CoefficientSource", "StoredCoefficients");
  }
  const int cluster = source.config.cluster;
  if (cluster == 0) return source.include("head/rows/row_two_reads.h");
  source.constant("kCluster", cluster);
  source.include("head/rows/cluster_one_pass.h");
  source.shared_bytes(static_cast<int>(abi::slice_shared_bytes(row_bytes(problem), cluster)));
}

}  // namespace

constexpr op::FamilyInfo kRowStatistics{.name = "row_statistics",
                                        .kernels = GRPOJIT_KERNELS_OF(kRowStatistics),
                                        .configs = statistics_configs,
                                        .define = define_rows<false>,
                                        .headers = {"head/rows/row_statistics.h"}};
constexpr op::FamilyInfo kRowOnePass{.name = "row_one_pass",
                                     .kernels = GRPOJIT_KERNELS_OF(kRowOnePass),
                                     .configs = one_pass_configs,
                                     .define = define_one_pass};
constexpr op::FamilyInfo kRowBackward{.name = "row_backward",
                                      .kernels = GRPOJIT_KERNELS_OF(kRowBackward),
                                      .configs = backward_configs,
                                      .define = define_rows<true>,
                                      .headers = {"head/rows/row_backward.h"}};

}  // namespace grpojit::head::family
