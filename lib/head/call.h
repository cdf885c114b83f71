// A call after its arguments have been checked, in the form that the kernels take.
#pragma once

#include <array>

#include "grpojit/plan.h"
#include "lib/schema/problem.h"
#include "lib/schema/tensors.h"
#include "templates/abi/entries.h"
#include "templates/abi/matrix.h"
#include "templates/abi/rows.h"
#include "templates/abi/sampler.h"

namespace grpojit::head {

struct Shape {
  int tokens = 0;
  int sequences = 0;
  int longest = 0;  // No sequence has more positions.
  int ranks = 0;    // That share the vocabulary.
  // In all, with any padding.
  int support_ids = 0;
  int score_ids = 0;
  int listed_ids = 0;  // How many of each row's best ids a sampler puts in order.

  bool operator==(const Shape&) const = default;
};

inline constexpr int kMaxRanks = 4096;

// A whole vocabulary is one shard with no padding.
struct Shard {
  int rank = 0;
  int first_id = 0;
  int whole_vocab = 0;
  int columns = 0;  // It may be 0, unlike the problem's `vocab`.
  int padding = 0;
  const AllReduce* all_reduce = nullptr;
};

struct Call {
  Problem problem;
  Shape shape;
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
  bool allow_tf32 = false;
  bool accumulate = false;
  bool frozen_head = false;
  bool has_backward =
      false;  // Whether this forward was given a state, even one that it leaves empty.
  SavedState* saved = nullptr;

  abi::Filters filters{};
  abi::SampleOutputs samples{};

  // For the operations without tokens.
  abi::AdvantagesArgs advantages{};
  abi::ScaleArgs scale{};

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
