// A call after its arguments have been checked, in the form that the kernels take.
#pragma once

#include <array>

#include "lib/head/request.h"
#include "lib/op/call.h"
#include "lib/schema/tensors.h"
#include "templates/head/abi/entries.h"
#include "templates/head/abi/matrix.h"
#include "templates/head/abi/rows.h"

namespace grpojit::head {

inline constexpr int kMaxRanks = 4096;
static_assert(abi::kWholeVocabulary == kWholeVocabulary);

// A whole vocabulary is one shard with no padding.
struct Shard {
  int rank = 0;
  int first_id = 0;
  int whole_vocab = 0;
  int columns = 0;  // It may be 0, unlike the problem's `vocab`.
  int padding = 0;
  const AllReduce* all_reduce = nullptr;
};

struct Call : op::Call, Request {
  absl::StatusOr<op::Plan> plan(const jit::DeviceInfo& device,
                                const op::Constraints& constraints) const override;
  bool is_like(const op::Plan& plan) const override;
  absl::StatusOr<op::Plan> fit(const op::Plan& larger,
                               const jit::DeviceInfo& device) const override;
  int tokens() const override { return shape.tokens; }
  absl::Status walk(const op::Run& run) const override;
  const Buffer* saved_state() const override { return saved != nullptr ? &saved->buffer : nullptr; }
  absl::StatusOr<op::SavedBound> bound_saved_state(
      const jit::DeviceInfo& device, const op::Constraints& constraints) const override;
  std::optional<PrewarmProblem> model() const override;
  absl::StatusOr<std::unique_ptr<op::StandIn>> stand_in(
      const op::Plan& plan, op::Scale scale, const jit::DeviceInfo& device) const override;
  std::unique_ptr<op::Call> fused_trial(const Target& target) const override;

  Shard shard;
  std::array<abi::Field, tensor::kCount> fields;  // Those of absent tensors have no data.

  abi::IdLists support;
  abi::IdLists scored;
  abi::ListField score_logprobs;
  abi::ListField grad_score_logprobs;

  abi::Transform transform{};
  abi::Loss loss{};
  double entropy_quantile = 1;
  float gradient_tolerance = 0;
  bool accumulate = false;
  SavedState* saved = nullptr;

  abi::Field& operator[](tensor::Id id) { return fields[id]; }
  const abi::Field& operator[](tensor::Id id) const { return fields[id]; }

  // The logits or the hidden states, and their gradient.
  tensor::Id input_id() const { return problem.is_linear() ? tensor::kHidden : tensor::kLogits; }
  tensor::Id grad_input_id() const {
    return problem.is_linear() ? tensor::kGradHidden : tensor::kGradLogits;
  }
  const abi::Field& input() const { return fields[input_id()]; }
  const abi::Field& grad_input() const { return fields[grad_input_id()]; }

  abi::TokenOutputs outputs() const {
    return {.logprobs = fields[tensor::kLogprobs], .entropy = fields[tensor::kEntropy]};
  }
  abi::Upstream upstream() const {
    return {.logprobs = fields[tensor::kGradLogprobs], .entropy = fields[tensor::kGradEntropy]};
  }
  abi::i64* status() const { return reinterpret_cast<abi::i64*>(fields[tensor::kStatus].data); }
};

// A matrix with a row for each token, addressed like the caller's tensors.
inline abi::Field by_token(const Call& call, abi::Field matrix) {
  if (call[tensor::kCuSeqlens].data == nullptr)
    matrix.sequence_stride = call.shape.longest * matrix.position_stride;
  return matrix;
}

}  // namespace grpojit::head
