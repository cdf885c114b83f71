// A workload's tensors on a device, with their float64 answers and the floors to time against.
#pragma once

#include <cmath>
#include <memory>
#include <string>
#include <vector>

#include "lib/runtime/engine.h"
#include "tools/bench/kernel_args.h"
#include "tools/case/case_file.h"
#include "tools/case/stage.h"

namespace grpojit::tools {

struct WorkloadShape {
  enum class Kind : uint8_t {
    kPeaked,
    kRollout,  // 40% of the tokens are masked, and 40% of the rest have no advantage.
    kReplay,   // Each token has a support.
    kFlat,     // The hidden states are so small that all ids are about equally likely.
  };

  std::string name;
  int sequences = 0;
  int positions = 0;
  int hidden = 0;  // 0 if the workload starts from logits.
  int vocab = 0;
  Kind kind = Kind::kPeaked;
  DType weight_dtype = DType::kBFloat16;
  DType input_dtype = DType::kBFloat16;
  const Case* recorded = nullptr;  // A model's own rollout, in place of the generated one.

  int tokens() const { return sequences * positions; }
};

// Which of the workload's answers a trial gives, beyond its log-probs and entropy.
struct Checks {
  bool grad_input = true;
  bool grad_weight = true;
  bool gradient_work = false;
  int tokens = 0;  // If it takes only the first few.
  EntropyOver entropy_over = EntropyOver::kVocabulary;
};

// Against float64. Negative where there is nothing to compare.
struct Errors {
  double logprob = -1;
  double entropy = -1;
  double grad_input = -1;
  double grad_weight = -1;
};

// A NaN stays.
inline void keep_worst(double& error, double difference) {
  if (!std::isnan(error)) error = std::max(std::abs(difference), error);
}

class Workload {
 public:
  static absl::StatusOr<std::unique_ptr<Workload>> create(const WorkloadShape& shape,
                                                          Engine& engine, jit::Device& device);

  const WorkloadShape& shape() const { return shape_; }
  // Trials may add tensors of their own.
  Stage& stage() { return stage_; }

  GrpoLossArgs grpo_loss() const;
  LogprobsArgs logprobs() const;
  LinearGrpoLossArgs linear_grpo_loss() const;
  // These two take the tokens in one run. The upstream gradient is the default loss's.
  LinearLogprobsArgs linear_logprobs() const;
  LinearLogprobsBackwardArgs linear_logprobs_backward() const;

  absl::Status copy_logits();
  absl::Status read_weight();
  // The first `count` of the three products by cuBLASLt, unchunked and with bf16 results.
  absl::Status library_products(int count, jit::Stream stream);

  // Fills them with NaN. They keep their addresses.
  absl::Status reset_outputs();
  absl::StatusOr<Errors> errors(const Checks& checks);

 private:
  enum class Kernel : uint8_t { kFillWeight, kFillPolicy, kWiden, kSample, kCompare, kRead };

  Workload(WorkloadShape shape, jit::Device& device)
      : shape_(std::move(shape)), device_(device), stage_(device) {}

  int columns() const { return shape_.hidden > 0 ? shape_.hidden : shape_.vocab; }
  abi::Field field_of(const Tensor& tensor) const;

  absl::Status load_kernels(Engine& engine);
  absl::Status launch(Kernel kernel, int64_t blocks, const abi::BenchArgs& args);
  absl::Status multiply(jit::Product product, jit::Stream stream = nullptr);
  absl::Status place_inputs();
  absl::Status make_policy_and_answers();
  absl::Status make_upstream();
  absl::StatusOr<double> gradient_error(const Tensor& got, const Tensor& want, int rows);

  WorkloadShape shape_;
  jit::Device& device_;
  Stage stage_;
  std::vector<jit::KernelHandle> kernels_;
  Array advantages_on_host_;
  Array true_statistics_;  // Each token's log-prob and entropy.
  double live_tokens_ = 0;

  Tensor input_, weight_, token_ids_, mask_, support_ids_, advantages_, old_logprobs_, upstream_;
  Tensor loss_, logprobs_, entropy_, grad_input_, grad_weight_;
  Tensor true_grad_input_, true_grad_weight_, true_support_entropy_, row_results_, floor_logits_;
  Buffer product_scratch_;
};

}  // namespace grpojit::tools
