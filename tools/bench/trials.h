// What the benchmark times on each workload, and against what.
#pragma once

#include <functional>

#include "tools/bench/workload.h"

namespace grpojit::tools {

// Plans that are ready to run, with their memory.
struct Prepared {
  std::function<absl::Status()> run;
  size_t memory_bytes = 0;
  std::string plan;
  std::vector<std::pair<Problem, Route>> problems;
  // For results that the workload has no answers to.
  std::function<absl::StatusOr<Errors>()> own_errors;
};

using Prepare = std::function<absl::StatusOr<Prepared>(Workload&, Engine&, jit::Device&)>;

struct Trial {
  std::string name;
  Prepare prepare;
  std::string floor_name;
  Prepare floor;
  double target = 0;  // The most that the ratio to the floor should be; 0 for none.
  int tokens = 0;
  bool has_true_gradients = false;
  EntropyOver entropy_over = EntropyOver::kVocabulary;
  bool writes_grad_weight = true;  // The workload's own, which is the one that can be checked.
  bool reports_work = false;
};

std::vector<WorkloadShape> standard_workloads();
std::vector<Trial> trials_for(const WorkloadShape& shape, const Target& target);

}  // namespace grpojit::tools
