// A call after its arguments have been checked, in the form that the kernels take.
#pragma once

#include <absl/status/statusor.h>

#include "grpojit/plan.h"
#include "lib/schema/problem.h"
#include "templates/abi/matrix.h"
#include "templates/abi/rows.h"

namespace grpojit::ops {

// Kernels index tokens, blocks and columns with 32 bits.
inline constexpr int64_t kMaxTokens = int64_t{1} << 27;
inline constexpr int64_t kMaxColumns = int64_t{1} << 30;

struct Shape {
  int tokens = 0;
  int sequences = 0;
  int longest = 0;  // No sequence has more positions.
  int ranks = 0;    // That share the vocabulary.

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

  abi::Field token_ids;
  abi::Field mask;
  abi::Field offsets;
  abi::Field input;  // The logits, or the hidden states.
  abi::Field weight;
  abi::Field bias;
  abi::Transform transform{};
  abi::Upstream upstream;
  abi::Loss loss{};
  double entropy_quantile = 1;
  bool allow_tf32 = false;

  abi::TokenOutputs outputs;
  abi::PublishArgs metrics{};
  abi::Field grad_input;
  abi::Field grad_weight;
  abi::Field grad_bias;
  bool accumulate = false;
  abi::i64* status = nullptr;
  SavedState* saved = nullptr;

  abi::AdvantagesArgs advantages{};
  abi::ScaleArgs scale{};
};

// A plan needs no data, so its tensors may have null pointers.
enum class Purpose : uint8_t { kPlan, kRun };

absl::Status describe_call(ArgsRef args, Purpose purpose, Call& call);

}  // namespace grpojit::ops
