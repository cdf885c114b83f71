// A workload's tensors on a device, with their float64 answers and the floors to time against.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lib/jit/memory.h"
#include "lib/runtime/engine.h"
#include "tools/bench/kernel_args.h"
#include "tools/case/case_file.h"
#include "tools/case/stage.h"

namespace grpojit::tools {

struct WorkloadShape {
  std::string name;
  int sequences = 0;
  int positions = 0;
  int hidden = 0;  // 0 if the workload starts from logits.
  int vocab = 0;
  bool rollout = false;  // 40% of the tokens are masked, and 40% of the rest have no advantage.
  bool replay = false;   // Each token has a support.
  DType input_dtype = DType::kBFloat16;
  DType weight_dtype = DType::kBFloat16;
  const Case* recorded = nullptr;  // A model's own rollout, in place of the generated one.
  bool flat = false;  // The hidden states are so small that all ids are about equally likely.

  int tokens() const { return sequences * positions; }
};

// Against float64. Negative where there is nothing to compare.
struct Errors {
  double logprob = -1;
  double entropy = -1;
  double grad_input = -1;
  double grad_weight = -1;
};

class Workload {
 public:
  static absl::StatusOr<std::unique_ptr<Workload>> create(const WorkloadShape& shape,
                                                          Engine& engine, jit::Device& device);

  const WorkloadShape& shape() const { return shape_; }

  GrpoLossArgs grpo_loss() const;
  LogprobsArgs logprobs() const;
  LinearGrpoLossArgs linear_grpo_loss() const;
  // Over the first `tokens` tokens.
  LinearLogprobsArgs linear_logprobs(int tokens) const;
  // Its upstream gradient is the default loss's.
  LinearLogprobsBackwardArgs linear_logprobs_backward() const;

  // For the tensors that only some trials have.
  Stage& stage() { return stage_; }

  absl::Status copy_logits();
  absl::Status read_weight();
  // The first `count` of the three products by cuBLASLt, unchunked and with bf16 results.
  absl::Status library_products(int count, int tokens);

  // What the last call with a `gradient_tolerance` wrote there.
  Tensor gradient_work_output() const { return {work_.data(), DType::kFloat32, {2}}; }
  absl::StatusOr<std::vector<float>> gradient_work() const;

  absl::Status poison_outputs();
  absl::StatusOr<Errors> errors(int tokens, bool gradients, EntropyOver entropy_over);

 private:
  enum class Kernel : uint8_t { kFillWeight, kFillPolicy, kWiden, kSample, kCompare, kRead };

  Workload(WorkloadShape shape, jit::Device& device)
      : shape_(std::move(shape)), device_(device), stage_(device) {}

  int columns() const { return shape_.hidden > 0 ? shape_.hidden : shape_.vocab; }
  Tensor per_token(const jit::Memory& memory, DType dtype) const;
  Tensor token_rows(const jit::Memory& memory) const;
  Tensor weight_view(const jit::Memory& memory) const;
  abi::Field field_of(const jit::Memory& memory, DType dtype) const;
  Tokens token_args() const;
  LossOutputs loss_outputs() const;

  absl::Status load_kernels(Engine& engine);
  absl::Status launch(Kernel kernel, int64_t blocks, const abi::BenchArgs& args);
  absl::Status multiply(jit::Product product);
  absl::Status allocate();
  absl::Status make_rollout();
  absl::Status upload_recorded();
  absl::Status make_policy_and_answers();
  absl::Status make_upstream();
  absl::StatusOr<double> gradient_error(const abi::Field& got, const jit::Memory& want, int rows);

  WorkloadShape shape_;
  jit::Device& device_;
  Stage stage_;
  std::vector<jit::KernelHandle> kernels_;
  std::vector<float> advantages_on_host_;
  std::vector<double> true_statistics_;
  double live_tokens_ = 0;

  jit::Memory input_, weight_, token_ids_, mask_, advantages_, old_logprobs_, upstream_;
  jit::Memory loss_, logprobs_, entropy_, grad_input_, grad_weight_, work_;
  jit::Memory true_grad_input_, true_grad_weight_, row_results_;
  jit::Memory support_ids_, true_support_entropy_;
  jit::Memory floor_logits_, product_scratch_;
};

}  // namespace grpojit::tools
