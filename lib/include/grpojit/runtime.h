#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "grpojit/export.h"
#include "grpojit/operations.h"
#include "grpojit/plan.h"
#include "grpojit/prewarm.h"
#include "grpojit/status.h"

namespace grpojit {

enum class LogLevel : int32_t { kInfo = 0, kWarning = 1 };

// Called from any thread, one call at a time. It must not call the runtime.
using LogCallback = std::function<void(LogLevel, std::string_view)>;

// What is left unset comes from the environment; see docs/deployment.md.
struct RuntimeOptions {
  // By default $GRPOJIT_CACHE_DIR, else grpojit/ in the XDG cache directory. An empty string
  // keeps kernels in memory only.
  std::optional<std::string> cache_dir;
  // Use cache directories that other users can write to. Entries are executable code. Also set by
  // GRPOJIT_CACHE_TRUST_SHARED=1.
  bool trust_shared_cache = false;
  // Without one, GRPOJIT_LOG=info or =warning prints to stderr.
  LogCallback log;
  // Searched in order before `cache_dir`, and never written.
  std::optional<std::vector<std::string>> read_only_cache_dirs;
  // In bytes. Beyond it, the least recently used entries of `cache_dir` go. The default is 1 GiB.
  std::optional<size_t> cache_size_limit;
  // Makes a kernel that is not in the cache an error.
  std::optional<bool> no_compile;
  std::optional<Autotune> autotune;
  // How long one tuning may spend on timing. The default is 4.
  std::optional<double> autotune_seconds;
  // A manifest file that gains each new problem that this runtime meets.
  std::optional<std::string> record_manifest;
};

// Totals since the runtime was made.
struct Counters {
  int64_t compiles = 0;
  int64_t disk_hits = 0;
  double compile_seconds = 0;
  int64_t memory_hits = 0;  // Calls and plans whose kernels were already loaded.
  int64_t tunings = 0;
  int64_t tuning_hits = 0;  // Configs that came from a record.
  double tuning_seconds = 0;
  // Indexed by `Route`. Runs of this runtime's plans count too.
  std::array<int64_t, 16> calls_by_route{};
};

// Compiles, caches and launches kernels. Thread-safe; make one for the process. Making it loads
// no CUDA library and touches no device.
class GRPOJIT_API Runtime {
 public:
  explicit Runtime(const RuntimeOptions& options = {});
  ~Runtime();
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;

  // The one-call forms find or build their plan, then run it. Given a workspace, they choose a
  // route that fits it. Given none, they take one from a pool, in stream order.
  Status logprobs(const LogprobsArgs& args, const PlanOptions& options, const Launch& launch = {});
  Status logprobs_backward(const LogprobsBackwardArgs& args, const PlanOptions& options,
                           const Launch& launch = {});
  Status grpo_loss(const GrpoLossArgs& args, const PlanOptions& options, const Launch& launch = {});
  Status linear_logprobs(const LinearLogprobsArgs& args, const PlanOptions& options,
                         const Launch& launch = {});
  Status linear_logprobs_backward(const LinearLogprobsBackwardArgs& args,
                                  const PlanOptions& options, const Launch& launch = {});
  Status linear_grpo_loss(const LinearGrpoLossArgs& args, const PlanOptions& options,
                          const Launch& launch = {});
  Status group_advantages(const GroupAdvantagesArgs& args, const PlanOptions& options,
                          const Launch& launch = {});
  Status scale_gradient(const ScaleGradientArgs& args, const PlanOptions& options,
                        const Launch& launch = {});
  Status sample(const SampleArgs& args, const PlanOptions& options, const Launch& launch = {});
  Status linear_sample(const LinearSampleArgs& args, const PlanOptions& options,
                       const Launch& launch = {});
  Status index_tree(const IndexTreeArgs& args, const PlanOptions& options,
                    const Launch& launch = {});
  Status tree_attention(const TreeAttentionArgs& args, const PlanOptions& options,
                        const Launch& launch = {});
  Status tree_attention_backward(const TreeAttentionBackwardArgs& args, const PlanOptions& options,
                                 const Launch& launch = {});
  Status divergence(const DivergenceArgs& args, const PlanOptions& options,
                    const Launch& launch = {});
  Status divergence_backward(const DivergenceBackwardArgs& args, const PlanOptions& options,
                             const Launch& launch = {});
  Status linear_divergence(const LinearDivergenceArgs& args, const PlanOptions& options,
                           const Launch& launch = {});
  Status linear_divergence_backward(const LinearDivergenceBackwardArgs& args,
                                    const PlanOptions& options, const Launch& launch = {});
  Status linear_divergence_loss(const LinearDivergenceLossArgs& args, const PlanOptions& options,
                                const Launch& launch = {});
  // Whichever of those `args` are for.
  Status run(ArgsRef args, const PlanOptions& options, const Launch& launch = {});

  // Plans for `args` without reading or writing its tensors. A null data pointer stands for
  // memory that will be 16-byte aligned.
  Result<Plan> plan(ArgsRef args, const PlanOptions& options);

  // Starts to compile, on other threads, all that the manifest's problems can launch. It needs no
  // GPU, and calls do not wait for it. Destroying the runtime cancels it.
  Result<Prewarm> prewarm(const Manifest& manifest, const PrewarmOptions& options = {});

  Counters counters() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// 0 if there is no driver or no GPU.
GRPOJIT_API int cuda_device_count();

}  // namespace grpojit
