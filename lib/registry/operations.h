// The list of operations.
#pragma once

#include "lib/op/descriptor.h"

// Each is its folder and its descriptor. Prewarming and tuning take them in this order, which puts
// a trainer's first call first.
#define GRPOJIT_OPERATIONS(X)           \
  X(head, kLinearGrpoLoss)              \
  X(head, kLinearLogprobs)              \
  X(head, kLinearLogprobsBackward)      \
  X(sampler, kLinearSample)             \
  X(head, kGrpoLoss)                    \
  X(head, kLogprobs)                    \
  X(head, kLogprobsBackward)            \
  X(sampler, kSample)                   \
  X(advantages, kGroupAdvantages)       \
  X(scale, kScaleGradient)              \
  X(attention, kIndexTree)              \
  X(attention, kTreeAttention)          \
  X(attention, kTreeAttentionBackward)  \
  X(distill, kDivergence)               \
  X(distill, kDivergenceBackward)       \
  X(distill, kLinearDivergence)         \
  X(distill, kLinearDivergenceBackward) \
  X(distill, kLinearDivergenceLoss)

// NOLINTBEGIN(bugprone-macro-parentheses): names cannot stand in parentheses.
#define GRPOJIT_DECLARE(folder, name) \
  namespace grpojit::folder {         \
  extern const op::Descriptor name;   \
  }
GRPOJIT_OPERATIONS(GRPOJIT_DECLARE)
#undef GRPOJIT_DECLARE

namespace grpojit::registry {

#define GRPOJIT_LIST(folder, name) &folder::name,
inline constexpr const op::Descriptor* kOperations[] = {GRPOJIT_OPERATIONS(GRPOJIT_LIST)};
#undef GRPOJIT_LIST
// NOLINTEND(bugprone-macro-parentheses)

// Null if there is none of that number.
const op::Descriptor* find_operation(Operation id);
absl::StatusOr<const op::Descriptor*> parse_operation(std::string_view what, std::string_view text);

// Every family that some call may launch there.
std::vector<op::Family> families_on(const Target& target);

Arguments flatten(ArgsRef args);

op::CheckedCall check_call(const Arguments& args, op::Purpose purpose);
// Checks and plans, with no runtime.
absl::StatusOr<op::Plan> plan_call(ArgsRef args, const jit::DeviceInfo& device,
                                   const op::Constraints& constraints);

}  // namespace grpojit::registry
