// A checked call of `tree_attention` or of its backward.
#pragma once

#include "lib/attention/hopper_families.h"

namespace grpojit::attention {

// All that a plan depends on, besides the number of tokens.
struct Form {
  const char* operation = "";
  bool backward = false;
  int heads = 0;
  int kv_heads = 0;
  HopperProblem hopper;
  bool aligned = false;  // As TMA needs.

  bool operator==(const Form&) const = default;
};

struct Call final : op::Call {
  Form form;
  abi::AttentionArgs args{};

  absl::StatusOr<op::Plan> plan(const jit::DeviceInfo& device,
                                const op::Constraints& constraints) const override;
  bool is_like(const op::Plan& plan) const override;
  absl::StatusOr<op::Plan> fit(const op::Plan& larger,
                               const jit::DeviceInfo& device) const override;
  int tokens() const override { return args.tokens; }
  std::optional<PrewarmProblem> model() const override;
};

}  // namespace grpojit::attention
