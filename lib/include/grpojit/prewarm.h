// Compiling ahead of time. Start one with `Runtime::prewarm`.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "grpojit/export.h"
#include "grpojit/objective.h"
#include "grpojit/status.h"

namespace grpojit {

// A model's head, its loss and its attention. It stands for every operation, route, config, set of
// outputs and alignment, with and without reference log-probs, at any token count.
struct PrewarmProblem {
  int64_t vocab = 0;
  int64_t hidden = 0;  // 0 for only the operations on logits.
  DType dtype = DType::kBFloat16;
  bool bias = false;
  bool softcap = false;  // Whether calls set `logit_softcap`.
  Objective objective;   // Its numbers do not matter, as none is compiled in.
  // For `tree_attention` on Hopper, which is compiled for its heads. Without a head size it is left
  // out, and without a value size that is the head size.
  int64_t head_size = 0;
  int64_t value_size = 0;
  bool windowed = false;          // Whether some layers have a window.
  bool capped_attention = false;  // Whether they have a softcap.
};

struct Manifest {
  std::vector<PrewarmProblem> problems;
  // Such as "sm_90" or "host". With none: this machine's GPUs, or its CPU if it has no GPU.
  std::vector<std::string> archs;
};

// A JSON manifest, as docs/deployment.md describes it.
GRPOJIT_API Result<Manifest> read_manifest(const std::string& path);
// A Hugging Face config.json, or the folder that holds one. The dtype is the config's, or else that
// of the safetensors weights beside it, or else a nested config's, or else fp32.
GRPOJIT_API Result<PrewarmProblem> read_model_config(const std::string& path);

// Counts of modules.
struct PrewarmProgress {
  int64_t total = 0;
  int64_t compiled = 0;
  int64_t cached = 0;
  int64_t failed = 0;
};

struct PrewarmOptions {
  int jobs = 0;  // Compiles at once; 0 for one to each processor.
  // Called after each module, from any thread, one call at a time. It must not call the runtime.
  std::function<void(const PrewarmProgress&, std::string_view module)> on_progress;
};

// A prewarm under way. Thread-safe and cheap to copy. Dropping it does not stop the work.
class GRPOJIT_API Prewarm {
 public:
  PrewarmProgress progress() const;
  bool done() const;
  // The first failure, once all else has been tried.
  Status wait() const;
  // Starts no more compiles. `wait` then fails, unless all were done.
  void cancel() const;

  struct State;
  explicit Prewarm(std::shared_ptr<State> state) : state_(std::move(state)) {}

 private:
  std::shared_ptr<State> state_;
};

}  // namespace grpojit
