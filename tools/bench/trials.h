// What the benchmark times on each workload, and against what.
#pragma once

#include <functional>

#include "tools/bench/workload.h"
#include "tools/case/staged_case.h"

namespace grpojit::tools {

using Run = std::function<absl::Status()>;

// Plans that are ready to run, with their memory.
struct Prepared {
  Run run;
  size_t memory_bytes = 0;
  std::string plan;
  FamilyConfigs configs;
  // For results that the workload has no answers to.
  std::function<absl::StatusOr<Errors>()> own_errors;
};

using Prepare = std::function<absl::StatusOr<Prepared>(Workload&, Engine&, jit::Device&)>;

struct Floor {
  std::string name;
  Prepare prepare;
};

struct Trial {
  std::string name;
  Prepare prepare;
  Floor floor;
  double target = 0;  // The most that the ratio to the floor should be; 0 for none.
  Checks checks;
};

struct Suite {
  WorkloadShape shape;
  std::vector<Trial> trials;
};

// The sizes that are above 0 replace those of every workload.
std::vector<Suite> standard_suites(const WorkloadShape& sizes, const Target& target);

// The workload `real`, which points to `rollout`.
absl::StatusOr<Suite> real_suite(const Case& rollout);
// For a policy on which `gradient_tolerance` can save nothing.
std::vector<Trial> flat_trials();

// `linear_sample` with and without top-p, against the bare product. On a GPU each is a CUDA graph.
std::vector<Trial> sampler_trials(int tokens);

// `linear_divergence_loss` of each kind, against the four bare products.
std::vector<Trial> distillation_trials(int teacher_width);

// `alone` again: with multiprocessors held by another stream, against its floor in the same
// conditions, and in a green context of most of the card, against itself on the whole.
std::vector<Trial> shared_gpu_trials(const Trial& alone);

}  // namespace grpojit::tools
